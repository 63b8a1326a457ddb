# Builds $(OUT)/check with $(FLAGS), at -O$(OPTIMIZE). See `run`.
SETS := portable $(if $(findstring x86_64,$(shell $(CXX) -dumpmachine)),avx2 avx512)
avx2 := -mavx2 -mf16c
avx512 := -mavx512f -mavx512bw -mavx512dq -mavx512vl

COMPILE := $(CXX) -std=c++17 -O$(OPTIMIZE) -g1 -Wall -Wextra -ffp-contract=off -pthread -MMD -MP \
	-I../../native $(FLAGS)
CHECKS := $(basename $(wildcard *.cpp))
CORE := $(filter-out kernels module,$(basename $(notdir $(wildcard ../../native/*/*.cpp))))
PARTS := $(CHECKS) $(CORE) $(SETS:%=kernels_%)
vpath %.cpp $(wildcard ../../native/*/)

# lending.cpp stands between the endpoint and the kernel.
$(OUT)/check: $(PARTS:%=$(OUT)/%.o)
	$(COMPILE) -Wl,--wrap=process_vm_readv $^ -o $@

# Optimising these would take longer than it saves.
$(patsubst %,$(OUT)/%.o,$(filter-out jobs copies,$(CHECKS))): COMPILE += -O0

$(SETS:%=$(OUT)/kernels_%.o): $(OUT)/kernels_%.o: kernels.cpp Makefile | $(OUT)
	$(COMPILE) -Wno-psabi -DKERNELS=$* $($*) -c $< -o $@

$(OUT)/%.o: %.cpp Makefile | $(OUT)
	$(COMPILE) -c $< -o $@

$(OUT):
	mkdir -p $@

-include $(wildcard $(OUT)/*.d)
