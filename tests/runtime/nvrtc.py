"""NVRTC needs no GPU, and compiles for any architecture."""

from cupy.cuda import nvrtc

from cupyops._runtime.source import OPTIONS, source

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # what RawModule adds


def compile_kernel(kernel, architecture):
    """The cubin, and the log with ptxas's report."""
    program = nvrtc.createProgram(source(kernel, architecture), kernel.file, [], [])
    try:
        nvrtc.addNameExpression(program, kernel.name)
        nvrtc.compileProgram(
            program, [*OPTIONS, *CUPY_OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
        )
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        raise AssertionError(f"{kernel.name}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
