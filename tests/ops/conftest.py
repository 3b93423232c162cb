from tests.ops.precision import every_format, force  # noqa: F401
