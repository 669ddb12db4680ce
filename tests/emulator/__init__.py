"""A GPU on the host: a replacement for the CUDA driver, which runs PTX by translating it to C."""
