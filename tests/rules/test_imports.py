"""Other libraries are imported only when needed."""

from tests.processes import run_python


def test_numpy_calls_import_no_other_library():
    code = """if True:
        import sys, cupyops
        cupyops.lrn([[1.0, 2.0]])
        print(sorted({"cupy", "torch", "jax"} & set(sys.modules)))
    """
    assert run_python(code) == "[]\n"


def test_missing_cupy_is_told_with_the_command_that_installs_it():
    code = """if True:
        import sys, cupyops
        sys.modules["cupy"] = None
        class OnAGpu:
            def __dlpack__(self, **options): raise NotImplementedError
            def __dlpack_device__(self): return 2, 0
        cupyops.logsigmoid(OnAGpu())
    """
    assert "pip install" in run_python(code)
