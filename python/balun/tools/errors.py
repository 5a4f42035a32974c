"""Failures as the one line that a user sees."""


class UsageError(Exception):
    """Bad input. The message names the cause and, where there is one, the remedy."""


def one_line(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # torch.compile wraps a backend's errors.
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, UsageError) else f"{type(error).__name__}: {text}"


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)
