"""Sending a user's code to a worker as it was, lambdas and closures included."""

import hashlib
import pickle
import uuid
from functools import cached_property, lru_cache
from typing import Self


class Sealed:
    """Immutable, and rebuilt once in each process, so that its copies there share their traces."""

    def ingredients(self) -> tuple:
        """The frozen arguments of `assembled`."""
        raise NotImplementedError

    @classmethod
    def assembled(cls, *ingredients: object) -> Self:
        """From what it was pickled as."""
        return cls(*ingredients)

    @cached_property
    def _pickled(self) -> bytes:
        import cloudpickle  # which only work in other processes needs

        return cloudpickle.dumps((type(self), self.ingredients()))

    @cached_property
    def token(self) -> str:
        """Text that differs when the frozen state does."""
        try:
            return hashlib.sha256(self._pickled).hexdigest()
        except Exception:  # It holds a lock or an open file, and can still run on threads.
            return uuid.uuid4().hex

    def __reduce__(self) -> tuple:
        return _unpickle, (self._pickled,)

    def __deepcopy__(self, memo: dict) -> Self:
        return self


@lru_cache(maxsize=64)
def _unpickle(pickled: bytes) -> Sealed:
    kind, ingredients = pickle.loads(pickled)
    return kind.assembled(*ingredients)
