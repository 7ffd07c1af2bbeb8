//! Sixteen threads use one context for a while. Values stay right, and memory stays flat.
//!
//! `DEVICE_GLOBAL_SOAK_SECONDS` sets the length of the run on the GPU.

use std::time::{Duration, Instant};

use device_global::cudarc::driver::CudaContext;
use device_global::testing::{
    Adapted, Audit, CudaPlatform, HostPlatform, Native, Platform, Program, Programmed,
};
use device_global::{Context, Global, Registry, Report, Result};

const THREADS: u32 = 16;
const TURNS_IN_ROUND: u32 = 16;
/// Pools grow to the most that was ever used at once, which these rounds come close to.
const WARM_UP_ROUNDS: u32 = 4;
/// One shared block of the library, and one page of the GPU's driver.
const SLACK_BYTES: usize = 2 << 20;

struct Soak {
    native: Box<dyn Native>,
    context: Context,
    program: Program,
    shared: Programmed,
    count: Global<u32>,
    input: Global<[u32]>,
    output: Global<[u32]>,
}

impl Soak {
    fn new(platform: &dyn Platform, audit: &Audit) -> Result<Self> {
        let (native, registry) = (platform.native(1)?, Registry::new());
        let context = native
            .builder()?
            .wrap(|backend| Adapted::new(backend, audit.clone()))
            .registry(&registry)
            .attach()?;
        let count = registry.declare("COUNT", &0)?;
        let input = registry.declare_zeroed("INPUT", 4)?;
        let output = registry.declare_zeroed("OUTPUT", 4)?;
        let program = Program::new([("COUNT", 4), ("INPUT", 16), ("OUTPUT", 16)]);
        let shared = Programmed::load(&*native, &context, &program)?;
        context.make_ready()?;
        Ok(Self { native, context, program, shared, count, input, output })
    }

    /// A thread's part of a round. It adds `TURNS_IN_ROUND` to the count.
    fn work(&self, thread: u32, round: u32) -> Result<()> {
        let queue = self.native.queue(&self.context, 0)?;
        let own_image = Programmed::load(&*self.native, &self.context, &self.program)?;
        let initial = vec![round + 1; 1 + 97 * thread as usize];
        let own = self.context.registry().declare(&format!("OWN{thread}"), &initial[..])?;
        assert_eq!(own.read_vec(&queue)?, initial);
        for turn in 0..TURNS_IN_ROUND {
            let program = if turn % 2 == 0 { &self.shared } else { &own_image };
            let values = [thread, round, turn, 1];
            let pending = queue.exclusive(&[&self.input, &self.output], || {
                self.input.write(&queue, &values)?;
                program.copy(&queue, (2, 0), (1, 0), 16)?;
                self.output.read_async(&queue, 0, vec![0; 4])
            })?;
            program.add(&queue, 0, 0, 1)?;
            program.fill(&queue, &own, turn)?;
            queue.writes().write_at(&own, 0, &[thread]).submit()?;
            let mut expected = vec![turn; own.len()];
            expected[0] = thread;
            assert_eq!(own.read_vec(&queue)?, expected);
            assert_eq!(pending.wait()?, values);
        }
        own_image.image.unload()?;
        self.context.registry().unregister(&own)
    }

    fn round(&self, round: u32) -> Result<Report> {
        std::thread::scope(|scope| {
            let start = |thread| scope.spawn(move || self.work(thread, round));
            let threads: Vec<_> = (0..THREADS).map(start).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a value is wrong"))
        })?;
        let count = self.count.read(&self.context.create_queue(0)?)?;
        assert_eq!(count, (round + 1) * THREADS * TURNS_IN_ROUND);
        self.context.report()
    }
}

/// `used_bytes` is the driver's figure, not the library's.
fn soak(
    platform: &dyn Platform,
    length: Duration,
    used_bytes: impl Fn(&Audit) -> usize,
) -> Result<()> {
    let audit = Audit::new();
    let (soak, start) = (Soak::new(platform, &audit)?, Instant::now());
    let used_bytes = || used_bytes(&audit);
    (0..WARM_UP_ROUNDS).try_for_each(|round| soak.round(round).map(drop))?;
    let (first, first_used) = (soak.context.report()?, used_bytes());
    let mut round = WARM_UP_ROUNDS;
    while round < 3 * WARM_UP_ROUNDS || start.elapsed() < length {
        let (now, used) = (soak.round(round)?, used_bytes());
        assert_eq!((&now.instances, now.modules), (&first.instances, first.modules));
        assert_eq!(now.queues_in_use, 0);
        assert!(now.block_bytes <= first.block_bytes + SLACK_BYTES, "{now}, after {first}");
        assert!(now.queues_pooled <= 3 * THREADS as usize, "{now}");
        assert!(now.events_in_use + now.events_pooled <= 16 * THREADS as usize, "{now}");
        let staged = now.staging_bytes - first.staging_bytes;
        assert!(used <= first_used + staged + SLACK_BYTES, "{used} bytes, after {first_used}");
        round += 1;
    }
    println!("after the warm-up, the driver had {first_used} bytes in use; {first}");
    let (last, used, elapsed) = (soak.context.report()?, used_bytes(), start.elapsed());
    println!("after {round} rounds in {elapsed:.0?}, {used} bytes; {last}");
    soak.context.teardown()?;
    audit.assert_all_released();
    Ok(())
}

#[test]
fn on_the_host() -> Result<()> {
    let platforms = [HostPlatform::Plain, HostPlatform::LikeCuda, HostPlatform::Minimal];
    let allocated = |audit: &Audit| audit.allocations().iter().map(|&(_, len)| len).sum();
    platforms.iter().try_for_each(|platform| soak(platform, Duration::ZERO, allocated))
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn on_cuda() -> Result<()> {
    let seconds = std::env::var("DEVICE_GLOBAL_SOAK_SECONDS").map_or(Ok(10), |text| text.parse());
    let length = Duration::from_secs(seconds.expect("DEVICE_GLOBAL_SOAK_SECONDS is a number"));
    let gpu = CudaContext::new(0).expect("there is a GPU");
    soak(&CudaPlatform, length, |_| {
        let (free, total) = gpu.mem_get_info().expect("the driver tells its memory");
        total - free
    })
}
