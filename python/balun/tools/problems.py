"""Problems: files in KernelBench's format, found by path or by a built-in name."""

import ast
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from balun.tools.errors import UsageError

# Each built-in workload, and the KernelBench problem that is the same program.
WORKLOADS = {
    "conv2d-mish-mish": "level2/4_Conv2d_Mish_Mish",
    "densenet121-transition": "level3/13_DenseNet121TransitionLayer",
    "cumsum-reverse": "level1/91_cumsum_reverse",
    "vanilla-rnn-hidden": "level3/34_VanillaRNNHidden",
    "tall-skinny-matmul": "level1/9_Tall_skinny_matrix_multiplication_",
}


@dataclass(frozen=True)
class Problem:
    name: str
    path: Path
    level: str = ""

    def load(self, batch_size: int | None = None) -> ModuleType:
        """Run the file, with its `batch_size` replaced so that sizes derived from it follow."""
        try:
            tree = ast.parse(self.path.read_bytes(), self.path.name)
        except SyntaxError as error:
            raise UsageError(f"syntax error on line {error.lineno or 1}: {error.msg}") from error
        for index, statement in reversed(list(enumerate(tree.body))):
            if batch_size is not None and assigns_batch_size(statement):
                tree.body.insert(index + 1, ast.parse(f"batch_size = {batch_size}").body[0])
        module = sys.modules["balun_problem"] = ModuleType("balun_problem")
        module.__file__ = str(self.path)
        exec(compile(tree, self.path, "exec"), vars(module))
        for name in ("Model", "get_inputs", "get_init_inputs"):
            if not callable(getattr(module, name, None)):
                raise UsageError(f"the file defines no {name}")
        return module


def assigns_batch_size(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign | ast.AnnAssign) and any(
        isinstance(node, ast.Name) and node.id == "batch_size" and isinstance(node.ctx, ast.Store)
        for node in ast.walk(statement)
    )


def find_problems(targets: Iterable[str]) -> list[Problem]:
    return list(dict.fromkeys(problem for target in targets for problem in expand(target)))


def expand(target: str) -> list[Problem]:
    path = Path(target)
    if target in WORKLOADS:
        return [Problem(target, Path(__file__).parent / f"workloads/{target.replace('-', '_')}.py")]
    if path.is_file():
        return [from_file(path, path.parent)]
    if not path.is_dir():
        raise UsageError(f"{target} is no file, folder or workload ({', '.join(WORKLOADS)})")
    # A checkout holds other Python files too. Only in its levels is every one a problem.
    files = [file for file in path.rglob("[!_.]*.py") if file.is_file()]
    files = [file for file in files if level_of(file)] or files
    if not files:
        raise UsageError(f"{target} holds no .py files")
    return [from_file(file, path) for file in sorted(files, key=in_numeric_order)]


def level_of(file: Path) -> str:
    folder = file.resolve().parent.name
    return folder if re.fullmatch(r"level\d+", folder) else ""


def from_file(file: Path, root: Path) -> Problem:
    level = level_of(file)
    name = f"{level}/{file.stem}" if level else str(file.relative_to(root).with_suffix(""))
    return Problem(name.encode(errors="replace").decode(), file.resolve(), level)


def in_numeric_order(file: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), str(file))
