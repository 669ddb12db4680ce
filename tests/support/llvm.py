"""What LLVM makes of a kernel."""

from opskit.backends.cpu import compilation


def optimised(source, target):
    module = compilation.lowered(source, target)
    module.compile()
    assert module.object_file()
    return str(module.ir)
