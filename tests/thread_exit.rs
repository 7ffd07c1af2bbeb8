//! The library is used by destructors that run after its dependencies' thread-locals are gone.

use std::cell::OnceCell;

use device_global::{Registry, host};

struct AtExit(Registry);

impl Drop for AtExit {
    fn drop(&mut self) {
        let native = host::NativeContext::new(1);
        let context = host::builder(&native).registry(&self.0).attach().unwrap();
        drop(context.load(host::Module::new().global("undeclared", 4)).unwrap());
        self.0.unregister(&self.0.find("early").unwrap()).unwrap();
        for index in 0..100 {
            self.0.declare(&format!("late{index}"), &index).unwrap();
        }
        context.teardown().unwrap();
    }
}

#[test]
fn a_thread_local_destructor_can_use_the_registry() {
    thread_local!(static AT_EXIT: OnceCell<AtExit> = const { OnceCell::new() });
    let registry = Registry::new();
    let shared = registry.clone();
    let work = move || {
        // First in, so it is destroyed last.
        AT_EXIT.with(|cell| drop(cell.set(AtExit(shared.clone()))));
        shared.declare("early", &1).unwrap();
    };
    std::thread::spawn(work).join().unwrap();
    assert!(registry.find("early").is_err() && registry.find("undeclared").is_err());
    assert_eq!(registry.find("late99").unwrap().size(), 4);
}
