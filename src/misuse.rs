//! Misuse that must not compile.
//!
//! Each case is a program with one hole, which is filled twice: with the misuse, which must fail
//! with the given error, and with its mended twin, which must compile. Only nightly rustdoc checks
//! error codes, so on stable the twin is what shows that the program fails for the right reason.

macro_rules! cases {
    ($($name:ident: $code:literal $(in $before:literal .. $after:literal)?, $wrong:literal => $right:literal;)*) => {$(
        #[doc = cases!(@program concat!("compile_fail,", $code), $($before,)? $wrong $(, $after)?)]
        #[doc = cases!(@program "no_run", $($before,)? $right $(, $after)?)]
        mod $name {}
    )*};
    (@program $attributes:expr, $($code:literal),*) => {
        concat!(
            "```", $attributes, "\n",
            "use device_global::*;
            device_global! {
                static GAIN: f32;
                static BINS: [u32; 4];
                static RESULTS: [u32; 4] as ReadOnly;
                static TAPS: [u32; 4] as WriteOnly;
                static SCRATCH: [u32; 4] as NoAccess;
            }
            let context = host::attach(&host::NativeContext::new(1))?;
            let queue = context.create_queue(0)?;
            let image = context.load(host::Module::new())?;\n",
            $($code, "\n",)*
            "Ok::<(), Error>(())\n```"
        )
    };
}

// Host access.
cases! {
    write_to_read_only: "E0277",
        "RESULTS.write(&queue, &[1; 4])?;" => "TAPS.write(&queue, &[1; 4])?;";
    read_of_write_only: "E0277", "TAPS.read(&queue)?;" => "RESULTS.read(&queue)?;";
    write_to_no_access: "E0277",
        "SCRATCH.write_at(&queue, 0, &[1])?;" => "BINS.write_at(&queue, 0, &[1])?;";
    read_of_no_access: "E0277", "SCRATCH.read_vec(&queue)?;" => "BINS.read_vec(&queue)?;";
    batched_write_to_read_only: "E0277",
        "queue.writes().write(&RESULTS, &[1; 4]);" => "queue.writes().write(&TAPS, &[1; 4]);";
    batched_read_of_write_only: "E0277",
        "queue.reads().read(&TAPS, &mut [0; 4]);" => "queue.reads().read(&RESULTS, &mut [0; 4]);";
    copy_to_read_only: "E0277",
        "BINS.copy_to(&queue, &RESULTS)?;" => "BINS.copy_to(&queue, &TAPS)?;";
    copy_from_write_only: "E0277",
        "TAPS.copy_to(&queue, &BINS)?;" => "RESULTS.copy_to(&queue, &BINS)?;";
    view_of_read_only: "E0277", "RESULTS.view(&queue)?;" => "BINS.view(&queue)?;";
    cast_to_gain_access: "E0277",
        "RESULTS.cast::<[u8]>()?.write_bytes(&queue, 0, &[1])?;"
        => "TAPS.cast::<[u8]>()?.write_bytes(&queue, 0, &[1])?;";
}

// The type of a value.
cases! {
    value_of_another_type: "E0308",
        "GAIN.write(&queue, &1_f64)?;" => "GAIN.write(&queue, &1_f32)?;";
    array_of_another_length: "E0308",
        "BINS.write(&queue, &[1; 5])?;" => "BINS.write(&queue, &[1; 4])?;";
    elements_of_another_type: "E0308",
        "BINS.write_at(&queue, 0, &[1_f32])?;" => "BINS.write_at(&queue, 0, &[1_u32])?;";
    initial_value_of_another_type: "E0308",
        "device_global! { static X: f32 = 1_u32; }" => "device_global! { static X: f32 = 1_f32; }";
    copy_to_another_type: "E0308",
        "BINS.copy_to(&queue, &GAIN)?;" => "BINS.copy_to(&queue, &TAPS)?;";
}

// Only plain data reaches a device.
cases! {
    static_with_a_pointer: "E0277",
        "device_global! { static X: &'static u8; }" => "device_global! { static X: usize; }";
    static_with_invalid_bit_patterns: "E0277",
        "device_global! { static X: bool; }" => "device_global! { static X: u8; }";
    static_with_padding: "E0277",
        "device_global! { static X: (u8, u32); }" => "device_global! { static X: [u32; 2]; }";
    declared_value_that_owns_memory: "E0277",
        "Registry::new().declare(\"X\", &vec![1])?;"
        => "Registry::new().declare(\"X\", vec![1].as_slice())?;";
    cast_to_invalid_bit_patterns: "E0277", "GAIN.cast::<char>()?;" => "GAIN.cast::<u32>()?;";
    host_slice_as_kernel_argument: "E0277"
        in "image.kernel(\"k\")?.launch_builder(&queue)?.arg(" .. ");", "&vec![1_u32]" => "&BINS";
}

// A buffer that a copy still uses.
cases! {
    source_changed_before_submit: "E0506"
        in "let mut gain = 1.0; let mut batch = queue.writes(); batch.write(&GAIN, &gain);" .. "",
        "gain = 2.0; batch.submit()?;" => "batch.submit()?; gain = 2.0;";
    source_freed_before_submit: "E0505"
        in "let bins = vec![1]; let mut batch = queue.writes(); batch.write_at(&BINS, 0, &bins);" .. "",
        "drop(bins); batch.submit()?;" => "batch.submit()?; drop(bins);";
    target_read_before_wait: "E0503"
        in "let mut gain = 0.0; let mut batch = queue.reads(); batch.read(&GAIN, &mut gain);" .. "",
        "let seen = gain; batch.wait()?;" => "batch.wait()?; let seen = gain;";
    target_read_while_filled: "E0382"
        in "let bins = vec![0; 4]; let pending = BINS.read_async(&queue, 0, bins)?;" .. "",
        "let seen = bins[0];" => "let seen = pending.wait()?[0];";
    source_changed_while_uploaded: "E0382"
        in "let mut bins = vec![0; 4];" .. "bins[0] = 1;",
        "BINS.write_owned(&queue, 0, bins)?;" => "BINS.write_at(&queue, 0, &bins)?;";
}

// Launches.
cases! {
    prepared_sent_to_another_thread: "E0277"
        in "let prepared = image.prepare(&queue)?; let event = prepared.event().cloned();
            std::thread::scope(|scope| { scope.spawn(move || drop(" .. ")); });",
        "prepared" => "event";
    prepared_outliving_its_queue: "E0505" in "let prepared = image.prepare(&queue)?;" .. "",
        "drop(queue); drop(prepared);" => "drop(prepared); drop(queue);";
    argument_freed_before_launch: "E0505"
        in "let (kernel, len) = (image.kernel(\"k\")?, Box::new(1_u32));
            let mut launch = kernel.launch_builder(&queue)?; launch.arg(&*len);" .. "",
        "drop(len); launch.arg(&0_u32);" => "launch.arg(&0_u32); drop(len);";
    temporary_argument_kept_past_its_statement: "E0716"
        in "let kernel = image.kernel(\"k\")?; let len = queue.device();" .. "",
        "let mut launch = kernel.launch_builder(&queue)?; launch.arg(&(len as u32)); drop(launch);"
        => "kernel.launch_builder(&queue)?.arg(&(len as u32)).arg(&GAIN);";
    launch_without_unsafe: "E0133"
        in "let (kernel, config) = (image.kernel(\"k\")?, LaunchConfig::for_num_elems(1));"
        .. "{ kernel.launch_builder(&queue)?.launch(config)? };",
        "" => "unsafe";
}

// Alignment.
cases! {
    alignment_that_is_no_power_of_two: "E0080"
        in "device_global! { #[global(align(" .. "))] static X: u32; }", "48" => "64";
    alignment_of_zero: "E0080"
        in "device_global! { #[global(align(" .. "))] static X: u32; }", "0" => "4";
    alignment_past_the_limit: "E0080"
        in "device_global! { #[global(align(" .. "))] static X: u32; }", "8192" => "4096";
    type_aligned_past_the_limit: "E0080"
        in "#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)] #[repr(C, align("
        .. "))] struct Pages([u8; 8192]); device_global! { static X: Pages; }",
        "8192" => "4096";
}
