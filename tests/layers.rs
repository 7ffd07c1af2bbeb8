//! Checks that `src/` keeps the layers of `docs/architecture.md`, and has no import cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A directory imports only itself and those of earlier rows.
const LAYERS: &[&[&str]] = &[
    &["error", "placement"],
    &["limits"],
    &["sync"],
    &["format", "registry", "backend"],
    &["memory"],
    &["queue"],
    &["copy"],
    &["instance"],
    &["image"],
    &["transfer"],
    &["context"],
    &["api"],
    &["cuda", "opencl", "host", "dpcpp"],
    &["capi", "testing", "protocols", "misuse"],
];
/// A driver's `backend/` imports only itself and the layers up to this one.
const BACKEND_LAYER: usize = 3;

/// A module's or an item's path from the crate's root.
type ItemPath = Vec<String>;

#[derive(Default)]
struct Module {
    imports: Vec<ItemPath>,
    reexports: Vec<ItemPath>,
}

/// Expands `a::{b, c::d}` at the start of `text`, and leaves what follows it.
fn expand_tree(text: &mut &str, mut path: ItemPath, paths: &mut Vec<ItemPath>) {
    loop {
        *text = text.trim_start();
        if let Some(rest) = text.strip_prefix('{') {
            *text = rest.trim_start();
            while !text.starts_with('}') {
                expand_tree(text, path.clone(), paths);
                *text = text[text.find([',', '}']).unwrap()..].trim_start_matches(',').trim_start();
            }
            *text = &text[1..];
            return;
        }
        let (name, rest) =
            text.split_at(text.find(|c: char| c != '_' && !c.is_alphanumeric()).unwrap());
        match name {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            "self" | "" => {}
            _ => path.push(name.into()),
        }
        *text = rest.strip_prefix("::").unwrap_or(rest);
        if text.len() == rest.len() {
            return paths.push(path);
        }
    }
}

fn parse_module(path: &ItemPath, source: &str) -> Module {
    let lines = source.lines().take_while(|line| !line.starts_with("mod tests {"));
    let code: String = lines.flat_map(|line| [line.split("//").next().unwrap(), "\n"]).collect();
    let (mut module, mut rest) = (Module::default(), &*code);
    while let Some(start) =
        ["crate::", "super::", "self::"].iter().filter_map(|root| rest.find(root)).min()
    {
        let (line, is_macro) =
            (rest[..start].rsplit('\n').next().unwrap().trim_start(), rest[..start].ends_with('$'));
        let (is_reexport, mut paths) =
            (line.starts_with("pub") && line.ends_with("use "), Vec::new());
        rest = &rest[start..];
        expand_tree(&mut rest, path.clone(), &mut paths);
        // A macro's paths belong to the file that expands it.
        if is_reexport { &mut module.reexports } else { &mut module.imports }
            .extend(paths.into_iter().filter(|_| !is_macro));
    }
    module
}

fn read_modules(directory: &Path, parent: &ItemPath, modules: &mut BTreeMap<ItemPath, Module>) {
    for file in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let (name, mut path) = (file.file_stem().unwrap().to_str().unwrap(), parent.clone());
        path.extend((!["mod", "lib"].contains(&name)).then(|| name.into()));
        if file.is_dir() {
            read_modules(&file, &path, modules);
        } else if file.extension().unwrap() == "rs" && name != "tests" {
            let module = parse_module(&path, &std::fs::read_to_string(&file).unwrap());
            modules.insert(path, module);
        }
    }
}

/// Returns the file that defines an item.
fn resolve_path(modules: &BTreeMap<ItemPath, Module>, path: &[String]) -> ItemPath {
    let len = (0..=path.len()).rfind(|&len| modules.contains_key(&path[..len])).unwrap();
    let source =
        modules[&path[..len]].reexports.iter().find(|source| source.last() == path.get(len));
    source.map_or_else(|| path[..len].to_vec(), |source| resolve_path(modules, source))
}

fn list_violations(modules: &BTreeMap<ItemPath, Module>) -> Vec<String> {
    let get_layer = |path: &ItemPath| {
        LAYERS
            .iter()
            .position(|names| names.contains(&&*path[0]))
            .unwrap_or_else(|| panic!("{} has no layer", path[0]))
    };
    let (mut violations, mut edges) = (Vec::new(), BTreeMap::new());
    for (path, module) in modules.iter().filter(|(path, _)| !path.is_empty()) {
        let targets = module.imports.iter().map(|import| resolve_path(modules, import));
        let targets: BTreeSet<_> =
            targets.filter(|target| !target.is_empty() && target != path).collect();
        let (own, max_layer) =
            match path.get(1).is_some_and(|name| name == "backend") && path[0] != "testing" {
                true => (&path[..2], BACKEND_LAYER + 1),
                false => (&path[..1], get_layer(path)),
            };
        let upward = targets
            .iter()
            .filter(|target| !target.starts_with(own) && get_layer(target) >= max_layer);
        violations.extend(
            upward.map(|target| format!("{} imports {}", path.join("::"), target.join("::"))),
        );
        edges.insert(path, targets);
    }
    // Whatever imports no remaining file, or is imported by none, is on no cycle.
    while let Some(&path) = edges.keys().find(|path| {
        !edges[*path].iter().any(|target| edges.contains_key(target))
            || !edges.values().any(|targets| targets.contains(**path))
    }) {
        edges.remove(path);
    }
    violations.extend(edges.keys().map(|path| format!("{} is on a cycle", path.join("::"))));
    violations
}

#[test]
fn imports_go_downwards_and_form_no_cycle() {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Vec::new(), &mut modules);
    assert!(modules.len() > 100);
    assert_eq!(list_violations(&modules), [""; 0]);
}

#[test]
fn detects_upward_import_and_cycle() {
    let sources = [
        ("", "pub use self::context::Context;"),
        ("context", "use crate::queue::{set, event::Event};"),
        ("queue", ""),
        ("queue event", "use super::set::Set;"),
        ("queue set", "fn f(_: crate::Context) {}"),
    ];
    let modules = sources.map(|(path, source)| {
        let path = path.split_whitespace().map(Into::into).collect();
        let module = parse_module(&path, source);
        (path, module)
    });
    let expected = [
        "queue::set imports context",
        "context is on a cycle",
        "queue::event is on a cycle",
        "queue::set is on a cycle",
    ];
    assert_eq!(list_violations(&modules.into()), expected);
}
