"""One copy of all that a scenario touches: its function, state, memory and random numbers."""

import torch

_RESULTS_KEPT = 3


class State:
    def __init__(self, new):
        self.a, self.b, self.table = new(), new(), {"c": new()}
        self.scale, self.flag = 0.75, True


class World:
    """`wrap` turns the plain function into the one to call."""

    def __init__(self, scenario, device, wrap):
        self._size, self._dtype, self._device = scenario.size, getattr(torch, scenario.dtype), device
        self._values = torch.Generator().manual_seed(0)
        self._random = torch.cuda if device == "cuda" else torch.random
        self.random_state = torch.Generator(device).manual_seed(1).get_state()
        self._arena = self._draw(4 * scenario.size**2)
        self._state = State(self._new)
        self._arguments, self._results = [], []
        self._names = {"n": scenario.size, "state": self._state, "turn": 0}
        self._names |= {"new": self._new, "window": self._window, "kept": self._kept, "refill": self._refill}

        scope = {"__name__": "generated_program", "torch": torch, "n": scenario.size, "state": self._state}
        exec(compile(scenario.program.source, "<generated program>", "exec"), scope)
        self.function = wrap(scope["program"])

    def change(self, statement):
        exec(statement, self._names)

    def call(self, expressions):
        self._refill(self._arena)
        self._names["turn"] += 1
        self._arguments = []
        for expression in expressions:
            self._names["previous"] = self._arguments[-1] if self._arguments else self._state.b
            self._arguments.append(eval(expression, self._names))
        self._random.set_rng_state(self.random_state)
        self._results = [self.function(*self._arguments), *self._results][:_RESULTS_KEPT]
        self.random_state = self._random.get_rng_state()

    def tensors(self):
        """All that the caller can still see, by name."""
        state = self._state
        named = {"arena": self._arena, "state.a": state.a, "state.b": state.b, "state.table['c']": state.table["c"]}
        named |= {f"x{index}": each for index, each in enumerate(self._arguments)}
        for age, result in enumerate(self._results):
            named |= {f"result {index} of {age} calls ago": each for index, each in enumerate(result)}
        return named

    def _draw(self, *shape):
        return (2 * torch.rand(shape, generator=self._values) - 1).to(self._device, self._dtype)

    def _new(self):
        return self._draw(self._size, self._size)

    def _window(self, offset, *strides):
        return self._arena.as_strided((self._size, self._size), strides, offset)

    def _kept(self, age):
        return self._results[age][0] if age < len(self._results) else self._new()

    def _refill(self, tensor):
        if 0 not in tensor.stride():
            tensor.copy_(self._draw(*tensor.shape))
