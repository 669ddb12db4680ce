"""A GPU on the host: a stand-in for libcuda, which runs PTX by translating it to C."""
