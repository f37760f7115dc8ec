//! Keeping a database's password out of `ps`, and from the programs that the server starts.

use std::os::unix::ffi::OsStrExt;

unsafe extern "C" {
    /// The C library's pointer to the first argument. The kernel lays the others out after it.
    static program_invocation_name: *mut u8;
}

/// Writes `shown` over `secret`, in the arguments of this process that end with it.
pub(crate) fn hide_password(secret: &str, shown: &str) {
    // SAFETY: no other thread has started that could read the environment.
    unsafe { std::env::remove_var("PGPASSWORD") };
    let mut cover = shown.as_bytes().to_vec();
    cover.resize(secret.len(), 0);
    let mut end = 0;
    for argument in std::env::args_os() {
        end += argument.len();
        if argument.as_bytes().ends_with(secret.as_bytes()) {
            // SAFETY: these bytes are the end of that argument, and no other thread has started that could read it.
            unsafe { program_invocation_name.add(end - cover.len()).copy_from(cover.as_ptr(), cover.len()) };
        }
        end += 1;
    }
}
