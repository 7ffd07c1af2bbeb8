//! Runs a test in a process of its own, for those that reset, fault, fork or exit.

use std::process::Command;

const MARKER: &str = "DEVICE_GLOBAL_TEST_CHILD";

/// Runs the calling test again in a child process, where `test` is called.
pub fn in_own_process<E: std::fmt::Debug>(test: impl FnOnce() -> Result<(), E>) {
    let thread = std::thread::current();
    let name = thread.name().expect("a test's thread has its name");
    if std::env::var_os(MARKER).is_some() {
        println!("{MARKER} started");
        return test().expect("the test passes");
    }
    let output = Command::new(std::env::current_exe().expect("the test's executable"))
        .args([name, "--exact", "--include-ignored", "--nocapture", "--test-threads=2"])
        .env(MARKER, "1")
        .output()
        .expect("the test starts");
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(
        output.status.success() && stdout.contains(MARKER),
        "{}\n{stdout}\n{stderr}",
        output.status
    );
}

/// Runs `child` in a fork of this process, and checks that it gives `true`.
#[cfg(unix)]
pub fn in_fork(child: impl FnOnce() -> bool) {
    // SAFETY: the child runs only what the test is about, and leaves without exit handlers.
    unsafe {
        let process = libc::fork();
        if process == 0 {
            libc::alarm(20);
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
            libc::_exit(i32::from(!passed.unwrap_or(false)));
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(process, &mut status, 0), process);
        assert_eq!(status, 0, "the forked child failed");
    }
}
