// Switching between stacks.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && defined(__ELF__)
#define JAX_OPS_OWN_SWITCH
#else
#include <ucontext.h>
#endif

namespace jax_ops::emulator {

#ifdef JAX_OPS_OWN_SWITCH
// swapcontext makes a system call at each switch, and a kernel makes millions of switches.
extern "C" void jax_ops_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .hidden jax_ops_switch_stack
  .globl jax_ops_switch_stack
jax_ops_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

class Fiber {
 public:
  // `entry` must never return. The stack's end is aligned to 16 bytes.
  void Start(std::byte* stack, size_t size, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + size);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    pointer_ = top - 8;  // Below the six registers that the switch pops.
  }
  void SwitchTo(Fiber& other) { jax_ops_switch_stack(&pointer_, other.pointer_); }

 private:
  void* pointer_ = nullptr;
};
#else
class Fiber {
 public:
  void Start(std::byte* stack, size_t size, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = size;
    makecontext(&context_, entry, 0);
  }
  void SwitchTo(Fiber& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_;
};
#endif

}  // namespace jax_ops::emulator
