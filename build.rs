//! Links the binary for a quick start, since scripts call it once or more per task.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        // At a fixed address, the loader has no pointers to relocate and so no pages to copy.
        println!("cargo::rustc-link-arg-bins=-no-pie");
        // With the unwinder linked in, libgcc_s is not loaded.
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}
