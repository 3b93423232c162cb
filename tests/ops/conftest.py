from tests.ops.precision import force  # noqa: F401
