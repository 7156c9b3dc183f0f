from contextlib import contextmanager


@contextmanager
def advice_on_memory_errors(config, ranks):
    yield
