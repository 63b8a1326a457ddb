# Builds $(OUT)/check with $(FLAGS). See `run`.
SETS := portable $(if $(findstring x86_64,$(shell $(CXX) -dumpmachine)),avx2 avx512)
avx2 := -mavx2 -mf16c
avx512 := -mavx512f -mavx512bw -mavx512dq -mavx512vl

COMPILE := $(CXX) -std=c++17 -O1 -g1 -Wall -Wextra -ffp-contract=off -pthread -I../../native $(FLAGS)
CHECKS := scenarios lending rank jobs arithmetic copies
PARTS := $(CHECKS) progress endpoint matcher simd transfer $(SETS:%=kernels_%)
COMMON := $(wildcard *.hpp ../../native/*/*.hpp) Makefile run
vpath %.cpp $(wildcard ../../native/*/)

# lending.cpp stands between the engine and the kernel.
$(OUT)/check: $(PARTS:%=$(OUT)/%.o)
	$(COMPILE) -Wl,--wrap=process_vm_readv $^ -o $@

# Optimising these would take longer than it saves.
$(OUT)/scenarios.o $(OUT)/lending.o $(OUT)/rank.o $(OUT)/arithmetic.o: COMPILE += -O0

$(OUT)/kernels_%.o: kernels.cpp ../../native/reduce/kernels.hpp Makefile run | $(OUT)
	$(COMPILE) -Wno-psabi -DKERNELS=$* $($*) -c $< -o $@

$(OUT)/%.o: %.cpp $(COMMON) | $(OUT)
	$(COMPILE) -c $< -o $@

$(OUT):
	mkdir -p $@
