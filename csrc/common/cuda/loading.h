// Loads every kernel on a card before a program starts.
//
// Left alone, CUDA loads a kernel at its first launch. That waits for the card to fall idle, so it
// can deadlock with a collective that is itself waiting for another card.
#pragma once

#include <typeinfo>
#include <vector>

#include "common/registry.h"

namespace jax_ops {

struct Launchable {
  const void* entry;
  const char* mangled_name;  // Of its Listing, which spells out the kernel's.
};

// Every kernel that the module can launch.
std::vector<Launchable>& Launchables();

// A use of `kernel` anywhere in the code puts it in that list when the module is imported. Launch
// takes every kernel from here, so no list is kept by hand.
template <auto kKernel>
struct Listing {
  using Pointer = decltype(kKernel);

  static Pointer Add() {
    Launchables().push_back({reinterpret_cast<const void*>(kKernel), typeid(Listing).name()});
    return kKernel;
  }
  static inline const Pointer kernel = Add();
};

// Loads them all on the current card, unless that has been done.
void LoadKernels();

// The handler that calls LoadKernels, under the name of the stage in which XLA is to run it.
Target LoadingStage();

// driver.cu defines these three, and so does the emulator.
int CurrentCard();
void LoadKernel(const void* entry);
// Whether the current card runs code that was compiled for sm_80 or later.
bool CardHasAmpereCode();

}  // namespace jax_ops
