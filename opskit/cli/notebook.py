"""The `%%fuse` cell of IPython and Jupyter."""

import ast
from typing import Any

from opskit.capture.function import run_module


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext opskit` calls."""
    from IPython.core.error import UsageError
    from IPython.core.magic import no_var_expand, output_can_be_silenced

    @no_var_expand
    @output_can_be_silenced
    def fuse(line: str, cell: str) -> Any:
        """Run the cell fused, with the functions that it calls."""
        if line.strip():
            raise UsageError(f"%%fuse takes no arguments, not {line.strip()!r}")
        if shell.user_ns is not shell.user_global_ns:
            raise UsageError("%%fuse cannot run in a shell that is embedded in a function")
        source = shell.transform_cell(cell)
        name = shell.compile.cache(source, shell.execution_count, raw_code=cell)
        tree = shell.transform_ast(shell.compile.ast_parse(source, name))
        shown = tree.body.pop() if tree.body and type(tree.body[-1]) is ast.Expr else None
        statements = shell.compile(tree, name, "exec")
        last = shown and shell.compile(ast.Expression(shown.value), name, "eval")
        run_module(statements, shell.user_ns)
        return last and run_module(last, shell.user_ns)

    shell.register_magic_function(fuse, "cell")
