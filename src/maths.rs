//! The two functions that SQLite and the progress bars want from the C maths library.
//!
//! With them defined here, the binary does not load that library, and every call from a task starts sooner.

#[unsafe(no_mangle)]
extern "C" fn pow(base: f64, exponent: f64) -> f64 {
    libm::pow(base, exponent)
}

#[unsafe(no_mangle)]
extern "C" fn log(number: f64) -> f64 {
    libm::log(number)
}
