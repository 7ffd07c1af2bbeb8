//! Finds the loaded images that have a variable of some name, without asking every module.

use std::collections::BTreeSet;

use hashbrown::{HashMap, HashSet};

use super::loaded::LoadedImage;
use crate::format::symbol::normalise;

#[derive(Default)]
pub(super) struct NameIndex {
    /// Images are indexed by the first search after their load, so that a load need not.
    unindexed: HashSet<u64>,
    /// The ids of the images that list each name or symbol.
    listed: HashMap<Box<str>, BTreeSet<u64>>,
    /// The images whose manifests may omit variables, by the order of their loads.
    unlisted: BTreeSet<u64>,
    /// For each name that was found, the last of `unlisted` that was asked, and the image that had it.
    probed: HashMap<Box<str>, (u64, u64)>,
}

fn iter_keys(image: &LoadedImage) -> impl Iterator<Item = &str> {
    image.variables.symbols.keys().map(|key| &**key)
}

impl NameIndex {
    /// Images must be inserted in the order of their ids.
    pub fn insert(&mut self, image_id: u64) {
        self.unindexed.insert(image_id);
    }

    pub fn remove(&mut self, image: &LoadedImage) {
        if self.unindexed.remove(&image.id) {
            return;
        }
        for key in iter_keys(image) {
            if self.listed.get_mut(key).is_some_and(|ids| ids.remove(&image.id) && ids.is_empty()) {
                self.listed.remove(key);
            }
        }
        self.unlisted.remove(&image.id);
        if self.unlisted.is_empty() {
            self.probed.clear();
        }
    }

    /// Returns the images that may have the variable.
    pub fn list_candidates<'a>(
        &mut self,
        name: &str,
        get_image: impl Fn(u64) -> &'a LoadedImage,
    ) -> BTreeSet<u64> {
        for image in std::mem::take(&mut self.unindexed).into_iter().map(get_image) {
            for key in iter_keys(image) {
                self.listed.entry(key.into()).or_default().insert(image.id);
            }
            self.unlisted.extend((!image.variables.is_complete).then_some(image.id));
        }
        let (last_asked, owner) = self.probed.get(name).copied().unwrap_or_default();
        let unlisted =
            self.unlisted.get(&owner).into_iter().chain(self.unlisted.range(last_asked + 1..));
        let listed = self.listed.get(&*normalise(name)).into_iter().flatten();
        unlisted.chain(listed).copied().collect()
    }

    /// Notes that, of the candidates, only `owner` has the variable.
    pub fn set_owner(&mut self, name: &str, owner: u64) {
        if let Some(&last) = self.unlisted.last() {
            self.probed.insert(name.into(), (last, owner));
        }
    }
}
