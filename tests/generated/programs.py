"""Generates programs as Python source, so that a failure prints something one can read and run.

Every value is an n x n matrix, so any op fits any operands. Ops are continuous and keep values small,
so that a kernel which rounds differently stays within a tolerance.
"""

from dataclasses import dataclass

from hypothesis import strategies as st

STATE = ("state.a", "state.b", "state.table['c']")

OPS = (
    "torch.lerp({a}, {b}, 0.25)",
    "({a} @ {b} / n).tanh() + 0.25",
    "{a} * {b}.sigmoid()",
    "({a} - {b}).sin()",
    "torch.addmm({b}[0], {a}, {b}.t(), alpha=1 / n).cos()",
    "{a}.sum(0, keepdim=True) / n - {b}.tanh()",
    "{a}.amax(1, keepdim=True).tanh() * {b}",
    "{a}.softmax(1) + {b}.mean()",
    "{a}.cumsum(0) / n",
    "{a}.sort(1).values",
    "torch.maximum({a}, -{b})",
    "{a}.clone()",
    "{a} * state.scale",
    "({a}.cos() if state.flag else {b}.sin())",
    "{a} * torch.tensor(0.5, device={a}.device)",
    "{a}[torch.arange(n, device={a}.device).flip(0)]",
    "torch.eye(n, dtype={a}.dtype, device={a}.device)",
    "torch.cat([{a}, {b}], 1)[:, 1 : n + 1]",
    "torch.cat([{a}, {b}])[::2]",
)
RANDOM_OPS = (
    "{a} * torch.rand_like({a})",
    "torch.randn(n, n, dtype={a}.dtype, device={a}.device)",
    # On a GPU the mask depends on the operand's alignment, which is no part of the promise.
    "torch.nn.functional.dropout({a}.tanh(), 0.5)",
)
VIEWS = (
    "{a}.t()",
    "{a}.detach()",
    "{a}[:]",
    "{a}[1].expand(n, n)",
    "{a}.diagonal().unsqueeze(1).expand(n, n)",
    "{a}.reshape(-1).view(n, n)",
    "{a}.contiguous()",
)
# Sources are temporaries: PyTorch leaves a write that overlaps its own source undefined.
WRITES = (
    "{a}{w}.add_({b}{w}.sin(), alpha=0.25)",
    "{a}{w}.mul_(-0.75)",
    "{a}{w}.copy_({b}{w}.cos())",
    "{a}{w}.fill_(0.5)",
    "{a}{w}.clamp_(-0.25, 0.5)",
    "torch.sin({b}{w} + 1, out={a}{w})",
    "{a}.addmm_({b}.cos(), {b}.sin(), beta=0.5, alpha=1 / n)",
    "torch._foreach_add_([{a}{w}], 0.125)",
    "{a}{w}.uniform_(-1, 1)",
)
WINDOWS = ("", "[1:]", "[:, ::2]", "[0]", "[:, -1]", "[1:3, 1:]", ".diagonal()", "[2, 1]", "[:0]")


@dataclass(frozen=True)
class Program:
    """`source` defines `program(x0, ...)`, which reads the globals `torch`, `n` and `state`."""

    source: str
    arity: int

    def __repr__(self):
        return f'Program("""\n{self.source}""", {self.arity})'


@st.composite
def programs(draw):
    def pick(options):
        return draw(st.sampled_from(options))

    arguments = [f"x{index}" for index in range(draw(st.integers(1, 3)))]
    roots = [*arguments, *STATE]
    lines, made, ends = [], [], []

    def define(template, a, b):
        made.append(f"t{len(made)}")
        lines.append(f"{made[-1]} = {template.format(a=a, b=b)}")
        return made[-1]

    # A branch sees no other's temporaries, so only memory that both reach can order them.
    for _ in range(draw(st.integers(1, 4))):
        branch = [define(pick(OPS), pick(roots), pick(roots))]
        for _ in range(draw(st.integers(0, 4))):
            kind = pick(("op", "write", "view", "op", "write", "view", "op", "random", "rebind"))
            a, b = pick(pick((branch, roots))), pick(branch[::-1] + roots)
            if kind == "write":
                # An expanded tensor cannot be written.
                lines.append(f"if 0 not in {a}.stride(): {pick(WRITES).format(a=a, b=b, w=pick(WINDOWS))}")
            elif kind == "rebind":
                lines.append(f"{pick(STATE)} = {b}")
            else:
                branch.append(define(pick({"op": OPS, "view": VIEWS, "random": RANDOM_OPS}[kind]), a, b))
        ends.append(branch[-1])
    if len(ends) > 1 and draw(st.booleans()):
        ends = [define("torch.stack([{a}]).mean(0)", ", ".join(ends), None)]

    extras = [pick(made + roots) + pick(("", *WINDOWS)) for _ in range(draw(st.integers(0, 3)))]
    lines.append(f"return [{', '.join(ends + extras)}]")
    body = "".join(f"    {line}\n" for line in lines)
    return Program(f"def program({', '.join(arguments)}):\n{body}", len(arguments))
