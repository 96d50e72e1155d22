// The handler by which a compiled program raises an error.
#pragma once

namespace jax_ops {

// An XLA_FFI_Handler that always fails, with its attribute "message".
void* RefusalHandler();

}  // namespace jax_ops
