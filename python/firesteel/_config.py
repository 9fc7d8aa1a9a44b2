"""Settings that `compile` reads when it is called."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, fields


@dataclass(slots=True)
class Config:
    compiled_autograd: bool = True
    """Whether `.backward()` and `torch.autograd.grad` inside a compiled function are compiled too."""

    @contextlib.contextmanager
    def patch(self, **changes: bool) -> Iterator[None]:
        """Change settings for the length of a `with` block or a decorated call."""
        valid = [field.name for field in fields(self)]
        for name in changes:
            if name not in valid:
                raise ValueError(f"unknown setting {name!r}; the valid ones are: {', '.join(valid)}")
        before = {name: getattr(self, name) for name in changes}
        for name, value in changes.items():
            setattr(self, name, value)
        try:
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)


config = Config()
