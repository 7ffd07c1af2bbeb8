//! How the declarations of the host and of images are checked against each other.
//!
//! The host back end runs a module with the variables that the header would emit, and the manifest
//! is discovered in PTX that declares the same.

use device_global::ErrorKind::{Ambiguous, Mismatch, NotFound, Undeclared, Unsupported};
use device_global::testing::HostPlatform;
use device_global::testing::fixture::{Fixture, assert_error};
use device_global::{
    Declaration, Image, Manifest, Placement, Registry, Result, device_global, host,
};

const INT: u64 = 4;
const FLOAT: u64 = 20;
const STRUCT: u64 = 0;

/// A module's state space, symbol and bytes for each variable.
#[derive(Clone, Default)]
struct Module(Vec<(&'static str, String, Vec<u8>)>);

impl Module {
    fn constant(mut self, symbol: &str, words: &[u64]) -> Self {
        self.0.push(("const", symbol.into(), bytemuck::cast_slice(words).into()));
        self
    }

    fn variable(mut self, symbol: &str, bytes: &[u8]) -> Self {
        self.0.push(("global", symbol.into(), bytes.into()));
        self
    }

    fn global(self, name: &str, element_code: u64, size: u64) -> Self {
        self.constant(&format!("{name}_dg_slot"), &[0, 0xD602 << 48 | element_code << 41 | size])
    }

    fn initialised(self, name: &str, bytes: &[u8]) -> Self {
        self.global(name, STRUCT, bytes.len() as u64).variable(&format!("{name}_dg_initial"), bytes)
    }
}

fn attach(registry: &Registry) -> Result<Fixture> {
    Fixture::with_registry(&HostPlatform::Plain, registry, 1)
}

impl Module {
    fn load_with(&self, fixture: &Fixture, manifest: &Manifest<'_>) -> Result<Image> {
        let add = |code: host::Module, (_, symbol, bytes): &(_, String, Vec<u8>)| {
            code.variable(symbol, &**bytes)
        };
        fixture.context.load_with(self.0.iter().fold(host::Module::new(), add), manifest)
    }

    fn load(&self, fixture: &Fixture) -> Result<Image> {
        let declare = |(space, symbol, bytes): &(_, _, Vec<u8>)| {
            format!(".{space} .b8 {symbol}[{}] = {bytes:?};\n", bytes.len())
                .replace("= [", "= {")
                .replace("];", "};")
        };
        let ptx = ".version 8.0\n".to_owned() + &self.0.iter().map(declare).collect::<String>();
        self.load_with(fixture, &Manifest::discover(&ptx)?)
    }
}

fn read_value(fixture: &Fixture, name: &str) -> Result<Vec<u8>> {
    fixture.context.find(name)?.read_vec(&fixture.queue)
}

#[test]
fn initialiser_replaces_host_declaration() -> Result<()> {
    let module = Module::default().initialised("A", &[1, 2, 0, 0]).initialised("ZEROS", &[0; 2]);
    for manifest in [None, Some(Manifest::names(["A", "ZEROS"]))] {
        let fixture = attach(&Registry::new())?;
        let user = Module::default().global("A", STRUCT, 4).load(&fixture)?;
        assert_error(user.prepare(&fixture.queue), Undeclared, &["\"A\""]);
        let image = manifest
            .map_or_else(|| module.load(&fixture), |names| module.load_with(&fixture, &names))?;
        drop((user.prepare(&fixture.queue)?, image.prepare(&fixture.queue)?));
        assert_eq!(
            (read_value(&fixture, "A")?, read_value(&fixture, "ZEROS")?),
            (vec![1, 2, 0, 0], vec![0; 2])
        );

        fixture.context.find("A")?.write(&fixture.queue, &[9; 4])?;
        image.unload()?;
        let _reloaded = module.load(&fixture)?;
        assert_eq!(read_value(&fixture, "A")?, [9; 4]);
        assert_eq!(read_value(&attach(&fixture.registry)?, "A")?, [1, 2, 0, 0]);
    }
    Ok(())
}

#[test]
fn refuses_different_initial_values_in_either_order() -> Result<()> {
    let fixture = attach(&Registry::new())?;
    let (registry, initialised) =
        (&fixture.registry, |name, bytes| Module::default().initialised(name, bytes));
    registry.declare("HOST", &[1_u8, 2])?;
    registry.declare("ZEROS", &[0_u8; 2])?;
    initialised("HOST", &[1, 2]).load(&fixture)?;
    assert_error(
        initialised("HOST", &[1, 0]).load(&fixture),
        Mismatch,
        &["a different initial value"],
    );
    assert_error(
        initialised("ZEROS", &[0, 1]).load(&fixture),
        Mismatch,
        &["the host declares zeros"],
    );

    let _first = initialised("IMAGE", &[3, 0]).load(&fixture)?;
    assert_error(initialised("IMAGE", &[3, 4]).load(&fixture), Mismatch, &["an image declares"]);
    assert_error(registry.declare("IMAGE", &[0_u8; 2]), Mismatch, &["a different initial value"]);
    registry.register(Declaration::new("IMAGE", 2).initial([3, 0]).placement(Placement::Shared))?;
    assert_eq!(read_value(&fixture, "IMAGE")?, [3, 0]);

    let late = Module::default().global("LATE", STRUCT, 2);
    let _late = late.load_with(&fixture, &Manifest::names(["LATE"]).allow_undeclared())?;
    // A refused image leaves no initial value behind.
    assert_error(
        initialised("LATE", &[5, 5]).global("HOST", STRUCT, 3).load(&fixture),
        Mismatch,
        &["3 bytes"],
    );
    assert_eq!(read_value(&fixture, "LATE")?, [0, 0]);
    assert_error(
        initialised("LATE", &[5, 5]).load(&fixture),
        Mismatch,
        &["already started as zeros"],
    );
    Ok(())
}

#[test]
fn compares_element_width_and_float() -> Result<()> {
    device_global! { static GRID: [[f32; 2]; 2]; }
    let fixture = attach(Registry::global())?;
    let registry = &fixture.registry;
    let load = |name, code, size| Module::default().global(name, code, size).load(&fixture);
    registry.declare("SIGNED", &1_i32)?;
    registry.declare_zeroed::<u16>("SHORTS", 2)?;
    registry.declare("BYTES", &[0_u8; 4])?;
    for (name, code, size) in
        [("GRID", FLOAT, 16), ("GRID", STRUCT, 16), ("SIGNED", INT, 4), ("BYTES", INT, 4)]
    {
        load(name, code, size)?;
    }
    let message = "the host declares 32-bit floats, but the image declares 32-bit integers";
    assert_error(load(GRID.name(), INT, 16), Mismatch, &[message]);
    assert_error(load("SHORTS", INT, 4), Mismatch, &["16-bit integers"]);

    let _images = (load("BYTES", FLOAT, 4)?, load("LATER", INT, 4)?);
    assert_error(load("BYTES", INT, 4), Mismatch, &["32-bit floats"]);
    assert_error(
        registry.declare("LATER", &0_f32),
        Mismatch,
        &["an image declares 32-bit integers"],
    );
    registry.declare("LATER", &0_u32).map(drop)
}

#[test]
fn refuses_plain_variable_with_the_name_of_a_shared_global() -> Result<()> {
    let fixture = attach(&Registry::new())?;
    let (registry, plain) =
        (&fixture.registry, |symbol| Module::default().variable(symbol, &[1; 4]));
    registry.declare("SCALE", &1_f32)?;
    registry.declare("physics::MASS", &1_f32)?;
    registry.register(Declaration::new("OWN", 4).image_scope())?;
    for module in
        [plain("SCALE"), plain("_ZN7physics4MASSE"), Module::default().constant("SCALE", &[1])]
    {
        assert_error(
            module.load(&fixture),
            Mismatch,
            &["a module has a plain variable of this name"],
        );
    }
    let images = [plain("OWN").variable("X", &[2]).load(&fixture)?, plain("X").load(&fixture)?];
    for image in images {
        assert_error(registry.declare("X", &1_u8), Mismatch, &["plain variable"]);
        assert_error(
            Module::default().global("X", STRUCT, 4).load(&fixture),
            Mismatch,
            &["plain variable"],
        );
        image.unload()?;
    }
    registry.declare("X", &1_u8).map(drop)
}

#[test]
fn finds_variables_by_source_name() -> Result<()> {
    let names = [
        ("_ZN7physics5stepsE", "physics::steps"),
        ("_ZL7private", "private"),
        ("_ZN11_INTERNAL_x7physics6hiddenE", "physics::hidden"),
        ("_ZN11_INTERNAL_x12_GLOBAL__N_15levelE", "level"),
        ("__nv_static_7__4_a_cu__ZN11_INTERNAL_x1a1bE", "a::b"),
        ("_Z5tableIjLm3EE", "table<unsigned, 3>"),
        ("_Z5tableIfLm3EE", "table<float,3>"),
        ("_ZN12_GLOBAL__N_13boxI4PairIS1_IiEEEE", "box<Pair<Pair<int>>>"),
        ("_ZL5twice", "_ZL5twice"),
        ("_ZN12_GLOBAL__N_15twiceE", "_ZN12_GLOBAL__N_15twiceE"),
    ];
    let module = (0..)
        .zip(names)
        .fold(Module::default(), |module, (value, (symbol, _))| module.variable(symbol, &[value]));
    let fixture = attach(&Registry::new())?;
    let image = module.load(&fixture)?;
    for (value, (_, name)) in (0..).zip(names) {
        assert_eq!(read_value(&fixture, name)?, [value], "{name}");
    }
    assert_error(image.variable::<u8>("twice"), Ambiguous, &["several variables"]);
    Ok(())
}

#[test]
fn reads_named_globals_from_the_module() -> Result<()> {
    let fixture = attach(&Registry::new())?;
    let separate = |module: Module, name, size: u64| {
        module.constant(&format!("{name}_dg_descriptor"), &[0xD602 << 48 | size])
    };
    let module = separate(separate(Module::default().global("A", STRUCT, 5), "B", 6), "UNUSED", 7);
    let module = module.constant("B", &[0]).variable("PLAIN", &[0; 8]).variable("OLD", &[0; 16]);
    let names = Manifest::names(["A", "B", "UNUSED"]);
    assert_eq!(names.globals().next(), Some(("A", None)));
    let image = module.load_with(&fixture, &names)?;
    assert_eq!(
        ["A", "B", "UNUSED"].map(|name| fixture.registry.find(name).unwrap().size()),
        [5, 6, 7]
    );
    for slot in ["A_dg_slot", "B", "B_dg_descriptor"] {
        assert_error(image.variable::<[u8]>(slot), NotFound, &["no variable"]);
    }
    let load = |name| module.load_with(&fixture, &Manifest::names([name]));
    assert_error(load("PLAIN"), Mismatch, &["not a DEVICE_GLOBAL"]);
    assert_error(load("OLD"), Unsupported, &["recompile"]);
    assert_error(load("ABSENT"), NotFound, &["ABSENT_dg_slot"]);
    Ok(())
}
