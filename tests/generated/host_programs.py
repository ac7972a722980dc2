"""Generates programs that mix tensors with changing numbers, reads, appends and host data, as Python source.

A template's fields name the kind of value that fits: `t` a 3 x 4 tensor on the device, `c` one on the CPU, `a` a NumPy
array of that shape, `f` a float and `i` an int. Values stay small, so that a rounding error cannot grow.
"""

import re

ARGUMENTS = {"t": "x", "c": "batch", "a": "array", "f": "share", "i": "index"}
STATE = {
    "t": ["state.total"],
    "c": ["state.mean"],
    "a": [],  # What is computed from an array that never changes cannot be returned.
    "f": ["state.rate", "state.sums['loss']"],
    "i": ["state.steps"],
}

# Each is the kind of its value, or None for a statement, and its template.
TENSORS = (
    ("t", "({t} - {t}).sin()"),
    ("t", "{t} * {t}.sigmoid()"),
    ("t", "{t}.flip(0) * torch.rand_like(x)"),
    (None, "state.total.mul_(0.5).add_({t}.tanh(), alpha=0.25)"),
    (None, "x.mul_(-0.75)"),
)
NUMBERS = (
    ("i", "{i} + 1"),
    ("i", "{i} - {i}"),
    ("i", "{i} * 3 // 2"),
    ("f", "{i} / 64"),
    ("f", "{f} * 0.5 - {f} / 4"),
    ("f", "math.cos({i})"),
    ("f", "math.exp(-abs({f}))"),
    ("f", "math.sqrt(1 + {f} ** 2) - 1"),
    ("f", "1 / (1 + abs({f}))"),
    ("f", "min({f}, 0.25)"),
    ("f", "sum([{f}, {f}]) / 2"),
    ("t", "{t} * {f}"),
    ("t", "{f} - {t}"),
    ("t", "{t} / (1 + abs({i}))"),
    ("t", "{t}.add({t}, alpha={f}).tanh()"),
    ("t", "{t}.clamp(max={f})"),
    ("t", "torch.full_like(x, {f})"),
    ("t", "{t} * torch.tensor({f}, device=x.device)"),
    ("t", "{t}.sin() if {i} % 2 else {t}.cos()"),
    (None, "state.steps += 1"),
    (None, "state.rate = 0.5 * state.rate + 0.1"),
    (None, "state.sums['loss'] = 0.5 * state.sums['loss'] + math.tanh({f}) / 4"),
    (None, "state.last = {i}, {f}"),
    (None, "if state.steps % 3 == 0: state.total.mul_(0.5)"),
)
READS = (
    ("f", "{t}.mean().item()"),
    ("f", "float({t}[1, 2])"),
    ("f", "{t}[0].tolist()[1]"),
    ("f", "{t}.amax().cpu().item()"),
    ("i", "(x > 0).sum().item()"),
    ("c", "({t} * 0.5).cpu()"),
    ("a", "({t} * 0.5).cpu().numpy()"),
    ("t", "{t} / (1 + {t}.abs().max().item())"),
    ("t", "{t} * 0.5 if x.sum().item() > -3 else {t}.cos()"),
    ("t", "{t}.tanh() if math.isfinite({f}) else {t}"),
    (None, "state.last = {t}[:2].tolist()"),
    (None, "state.sums['loss'] = {t}.tanh().mean().item()"),
    (None, "if float(x[0, 0]) > 0.8: state.wins += 1"),
)
APPENDS = (
    (None, "state.history.append({f})"),
    (None, "state.history.append({t} + 1)"),
    (None, "state.history.extend([{i}, dict(loss={f})])"),
    (None, "state.history += [({i}, {f})]"),
    (None, "state.recent.append({f})"),
    (None, "state.recent.append({t}.sum())"),
    ("i", "len(state.history)"),
)
HOST_DATA = (
    ("t", "torch.as_tensor({a}, device=x.device) * 0.5"),
    ("t", "torch.from_numpy({a}).to(x.device).tanh()"),
    ("t", "torch.tensor({a}, device=x.device)"),
    ("t", "{c}.to(x.device).cos()"),
    ("t", "torch.empty_like(x).copy_({c})"),
    ("t", "{t} * {c}[0, 1]"),
    ("t", "{t} * torch.from_numpy(state.array).to(x.device)"),
    ("a", "array * state.array"),
    ("a", "({a} - {a}) / 2"),
    ("a", "np.tanh({a}) * 0.5"),
    ("a", "{a}.clip(-0.5, 0.5)"),
    ("c", "{c}.sin() * {c}"),
    ("c", "torch.tensor({a})"),
    ("f", "float({a}[1, 1])"),
    ("f", "{c}[2, 0].item()"),
    ("a", "{a}[::-1].copy()"),
    ("c", "{c}.clone().mul_({f}).tanh_()"),
    ("t", "torch.as_tensor({a} * {f}, dtype=x.dtype).to(x.device).tanh()"),
    (None, "state.array = (array + {a}) / 2"),
    (None, "state.mean = ({c} + {c}) / 2"),
    (None, "state.history.append(array * {a})"),
)
SUBJECTS = {
    "numbers": (NUMBERS,),
    "reads": (READS, READS, NUMBERS),
    "appends": (APPENDS, APPENDS, NUMBERS, READS),
    "host data": (HOST_DATA, HOST_DATA, READS),
    "all": (NUMBERS, READS, APPENDS, HOST_DATA),
}
# What the caller does between two calls.
CHANGES = (
    "state.steps = 0",
    "state.steps += 7",
    "state.rate *= -0.9",
    "state.sums = dict(loss=0.25)",
    "state.history.clear()",
    "state.history = [None]",
    "state.recent.clear()",
    "state.array *= -0.9",
    "state.array = state.array[::-1] * 0.9",
    "state.mean.mul_(-0.9)",
)


def host_program(choices, subject):
    """The source of `program`, and the names of its arguments. It reads `math`, `np`, `torch` and `state`."""
    names = {kind: [ARGUMENTS[kind], *STATE[kind]] for kind in ARGUMENTS}
    lines, made = [], []

    def operand(field):
        # The latest value is the likeliest, so that chains form.
        return choices.choice([*names[field[1]], names[field[1]][-1]] if made else names[field[1]])

    for _ in range(choices.randint(3, 8)):
        kind, template = choices.choice(choices.choice((TENSORS, *SUBJECTS[subject], *SUBJECTS[subject])))
        line = re.sub(r"\{(.)\}", operand, template)
        if kind:
            made.append(f"{kind}{len(made)}")
            names[kind].append(made[-1])
        lines.append(f"{made[-1]} = {line}" if kind else line)
    lines.append(f"return [{', '.join(['x + 1', *made])}]")
    body = "".join(f"    {line}\n" for line in lines)
    arguments = [name for name in ARGUMENTS.values() if re.search(rf"(?<!\.)\b{name}\b", body)]
    return f"def program({', '.join(arguments)}):\n{body}", arguments
