"""Lists of targets, names of parts, and what a target says of its kernels."""

import re

import pytest

from mlfc.errors import OptionError
from mlfc.target import parse_target
from mlfc.target.instruction_sets import instruction_set
from mlfc.target.syntax import join_targets, split_targets

M55 = "c -mcpu=cortex-m55"


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("cmsis-nn -mcpu=cortex-m55, c", M55),
        ("cmsis-nn -mcpu=cortex-m55,c", M55),
        ("cmsis-nn -mcpu cortex-m55 , c -keys=arm_cpu,cpu", f"{M55} -keys=arm_cpu,cpu"),
        ("cmsis-nn -mcpu=stm32h743, c", "c -mcpu=cortex-m7"),
        ("cmsis-nn -mcpu=cortex-m55 -mattr=+nomve, c", f"{M55}+nomve"),
        (f"cmsis-nn -mcpu=cortex-m55+nomve, {M55}", f"{M55}+nomve"),
        (f"cmsis-nn -mattr=+nomve,+nodsp, {M55}", f"{M55}+nomve+nodsp"),
        ("cmsis-nn -mcpu=cortex-m55, c -mcpu=cortex-m4", "c -mcpu=cortex-m4"),
        ("cmsis-nn -mcpu=cortex-m55, c -march=rv32gc", "c -march=rv32gc"),
        ("opencl, llvm", "opencl"),
        ("opencl,c", "opencl"),
        ("opencl -host='llvm -mcpu=haswell'", "opencl"),
        ("cmsis-nn -mcpu=Cortex-M55, c -mcpu=generic", M55),
        ("c -model=a,c", "c -model='a,c'"),
        ("opencl -keys=mali,opencl,gpu, llvm -mtriple=arm64-linux", "opencl -keys=mali,opencl,gpu"),
        ("cuda -arch=sm_90 -model='a, c',llvm", "cuda -arch=sm_90 -model='a, c'"),
        ('{"kind": "opencl", "host": {"kind": "llvm"}}', "opencl"),
        ('{"kind": "cuda", "host": "llvm -mcpu=haswell"}', "cuda"),
    ],
)
def test_a_list_means_one_target(text, same):
    target = parse_target(text)
    assert target == parse_target(same) == parse_target(str(target))
    assert split_targets(join_targets(split_targets(text))) == split_targets(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cmsis-nn -mcpu=cortex-m4", "needs a host"),
        ("cmsis-nn -cpu=cortex-m4, c", "no option -cpu"),
        ("cmsis-nn -mcpu=cortex-m4, llvm", "use 'c -mcpu=cortex-m4'"),
        ("ethos-u -accelerator_config=ethos-u55-256,cmsis-nn,c", "no code for 'ethos-u'"),
        ("metal, llvm", "no code for 'metal'"),
        ("llvm, opencl", "followed by the host"),
        ("cuda, opencl, llvm", "followed by the host"),
    ],
)
def test_a_list_that_cannot_be_served(text, message):
    with pytest.raises(OptionError, match=re.escape(message)):
        parse_target(text)


@pytest.mark.parametrize(
    ("core", "parts"),
    [
        ("m0", "stm32f030 nrf51822"),
        ("m0plus", "STM32G071RB stm32l073 rp2040 atsamd21g18 stm32wb09"),
        ("m3", "stm32f103c8 sam3x8e lpc1768"),
        ("m4", "stm32f407 STM32L4R5ZI stm32wb55 nRF52840 atsamd51 apollo4 mk64f12 Cortex-M4F"),
        ("m7", "stm32f746xx stm32H7xx imxrt10xx MIMXRT1062 same70"),
        ("m33", "stm32u585 stm32wba52 nrf5340dk rp2350 lpc55s69 efr32mg24 ra6m5 mps2_an521"),
        ("m55", "stm32n657 mps3_an547"),
        ("m85", "ra8d1"),
    ],
)
def test_a_part_means_its_core(core, parts, caplog):
    for part in parts.split():
        assert parse_target(f"c -mcpu={part}") == parse_target(f"c -mcpu=cortex-{core}")
        assert caplog.messages[-1] == f"-mcpu={part} means the core cortex-{core}"


@pytest.mark.parametrize("name", ["esp32s3", "atmega328p", "stm32z9"])
def test_an_unknown_core_is_said_to_get_plain_c(name, caplog):
    assert instruction_set(str(parse_target(f"c -mcpu={name}"))) == "plain C"
    (message,) = caplog.messages
    assert name in message and "plain C" in message


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("c", "plain C"),
        ("c -mcpu=cortex-m0+", "plain C"),
        ("c -mcpu=cortex-m4", "SMLAD"),
        (M55, "Helium"),
        (f"{M55}+nomve", "SMLAD"),
        (f"{M55}+nodsp", "plain C"),
        ("c -march=armv8-m.main+dsp", "SMLAD"),
        ("c -march=armv8.1-m.main+mve.fp", "Helium"),
        ("llvm -mcpu=haswell", "AVX2"),
        ("llvm -mcpu=cascadelake", "VNNI"),
        ("llvm -mcpu=cortex-a76", "SDOT"),
        ("opencl", "OpenCL"),
    ],
)
def test_the_instruction_set(text, start, caplog):
    assert instruction_set(str(parse_target(text))).startswith(start)
    assert not caplog.messages


def test_an_archive_that_kept_a_parts_name_has_plain_c():
    assert instruction_set("c -keys=cpu -mcpu=stm32f407") == "plain C"
