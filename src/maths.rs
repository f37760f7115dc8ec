//! The few functions that the binary wants from the C maths library.
//!
//! With them defined here it does not load that library, and every call from a task starts sooner. Code that needs
//! another still works: the linker then adds the library again.

macro_rules! from_libm {
    ($($name:ident($($argument:ident),+)),+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: f64),+) -> f64 {
            libm::$name($($argument),+)
        }
    )+};
}

from_libm!(exp(x), exp2(x), log(x), log2(x), log10(x), pow(x, y));
