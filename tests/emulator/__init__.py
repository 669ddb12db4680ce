"""A GPU on the host: a stand-in for the CUDA driver, which runs PTX by translating it to C."""
