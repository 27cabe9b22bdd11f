# Compiles the digits model three ways, unpacks each archive, and links a C program to it.
MLFC ?= mlfc
BUILD ?= ../../build/standalone
CFLAGS ?= -std=c99 -O2 -Wall -Wextra -Werror

firmware_FLAGS := --target c --io-in-workspace
firmware_CODE := codegen/host/src/*.c
threads_FLAGS := --target llvm --threads 2
threads_CODE := codegen/host/lib/*.o runtime/lib/*.o -pthread
graph_FLAGS := --target c --executor graph
graph_CODE := codegen/host/src/*.c runtime/src/*.c

all: $(BUILD)/firmware/main $(BUILD)/threads/main $(BUILD)/graph/main

$(BUILD)/%/main: %.c digit.h ../digits/digits.onnx
	mkdir -p $(@D)
	$(MLFC) compile ../digits/digits.onnx --module-name digits $($*_FLAGS) -o $(@D)/digits.tar
	cd $(@D) && tar xf digits.tar && $(CC) $(CFLAGS) -Icodegen/host/include -Iruntime/include \
		$(CURDIR)/$< $($*_CODE) -lm -o main
