#pragma once

/// Marks what the shared library exports. Everything else in it is hidden.
#define GRADWIRE_API __attribute__((visibility("default")))
/// For a private type in an exported class, which would otherwise be exported with it.
#define GRADWIRE_HIDDEN __attribute__((visibility("hidden")))
