//! What `offramp-core` reads from the code of AMD images, for processors old and new.

use std::collections::BTreeSet;

use offramp_core::image::Image;

use crate::compile;

#[test]
fn the_users_of_a_symbol_and_the_wave_size_come_from_the_image() {
    let processors = [("gfx90a", 64), ("gfx1030", 32), ("gfx1100", 32), ("gfx1200", 32)];
    for (processor, wave_size) in processors {
        let bytes = compile::kernels(processor, 5);
        let image = Image::parse(&bytes).unwrap();
        let users = |target| image.users(|name| name == target).unwrap();
        assert_eq!(users("table"), BTreeSet::from(["add"]), "{processor}");
        assert_eq!(users("hidden"), BTreeSet::from(["pointer", "peek", "indirect"]), "{processor}");
        assert_eq!(users("unused"), BTreeSet::new(), "{processor}");
        assert_eq!(image.symbols().unwrap().amd_wave_size(), Some(wave_size));
    }
}

#[test]
fn no_damage_makes_the_search_for_users_panic() {
    let intact = compile::kernels("gfx90a", 5);
    let mut refused = 0;
    // The symbols and the section headers come last.
    for place in (intact.len() - 2500..intact.len()).step_by(3) {
        let mut bytes = intact.clone();
        bytes[place] = !bytes[place];
        let users = Image::parse(&bytes).map(|image| image.users(|name| name == "hidden"));
        refused += usize::from(matches!(users, Ok(None)));
    }
    assert!(refused > 0);
}
