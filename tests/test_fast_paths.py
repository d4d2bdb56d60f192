"""However a product is spelled, it keeps the fast instructions, and ptxas has no complaint."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from benchmarks.gemm_kernels import matmul
from tests.devices import ARCHS, assemble
from tests.test_gemm import SPELLINGS, spelling


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", [*SPELLINGS, "tiles 256x256", "tiles 64x64"])
def test_fast_path(name, arch):
    kernel, _, arguments, _, _ = spelling(name, 512, 512, 512, bfloat16, np.zeros)
    ptx = kernel.compile(*arguments, arch=arch).ptx
    if arch == "sm_90":
        assert "wgmma.mma_async" in ptx
        assert "mma.sync" not in ptx
        assert "shared::cluster.global.mbarrier" in ptx
        assert "global.shared::cta.bulk_group" in ptx
        assert "cp.async.cg" not in ptx
    else:
        assert all(each in ptx for each in ("cp.async.cg", "ldmatrix", "mma.sync"))
    assembly = assemble(ptx, arch)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ())


@pytest.mark.parametrize("arch", ARCHS)
def test_many_narrow_copies_do_not_spill(arch):
    arrays = (np.zeros((512, 514), bfloat16) for _ in range(3))
    ptx = matmul.compile(*arrays, 128, 128, arch=arch).ptx
    assert "cp.async.ca" in ptx
    assert assemble(ptx, arch).spill_bytes == 0
