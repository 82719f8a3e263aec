//! Checks that every back end needs: whether a launch's shape is allowed, and which image fits.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::command::Launch;
use super::info::DeviceInfo;
use crate::image::{Image, Target};
use crate::{Error, Result, error};

/// The largest launch of one kernel on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchLimits {
    /// The most groups in each dimension.
    pub groups: [u32; 3],
    /// The most threads in a group.
    pub threads: u32,
    /// The most threads in each dimension of a group.
    pub threads_by_dimension: [u32; 3],
    /// The most dynamic shared memory for a group: the device's, less the kernel's static use.
    pub shared_bytes: u32,
}

/// Fails with [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a launch is empty or is
/// beyond `limits`.
#[inline]
pub fn launch(launch: &Launch<'_>, limits: &LaunchLimits) -> Result<()> {
    let fits = |shape: &[u32; 3], most: [u32; 3]| {
        shape.iter().zip(most).all(|(count, most)| (1..=most).contains(count))
    };
    let Launch { groups, threads, shared_bytes, .. } = launch;
    let in_group = threads.iter().copied().try_fold(1, u32::checked_mul);
    if in_group.is_none_or(|count| count > limits.threads)
        || !fits(threads, limits.threads_by_dimension)
    {
        Err(error!(
            InvalidArgument,
            "{threads:?} threads in a group do not fit; this kernel takes 1 to {}, and at most \
             {:?} by dimension",
            limits.threads,
            limits.threads_by_dimension.map(|most| most.min(limits.threads))
        ))
    } else if !fits(groups, limits.groups) {
        Err(error!(
            InvalidArgument,
            "{groups:?} groups of {threads:?} threads do not fit; the device takes from 1 to {:?} \
             such groups by dimension, so split larger work over several launches",
            limits.groups
        ))
    } else if *shared_bytes > limits.shared_bytes {
        Err(error!(
            InvalidArgument,
            "{shared_bytes} bytes of dynamic shared memory do not fit; this kernel has room for {}",
            limits.shared_bytes
        ))
    } else {
        Ok(())
    }
}

/// Fails with [`IncompatibleImage`](crate::ErrorKind::IncompatibleImage) if `device` cannot run
/// `image`.
pub fn image(device: &DeviceInfo, image: &Image<'_>) -> Result<()> {
    let code = image.target();
    if device.target.runs(code) { Ok(()) } else { Err(no_image_fits(device, [code])) }
}

/// Reads `images`, and chooses the one that suits `device` best.
///
/// Code for the device's own processor is best, and after it code for the newest processor. Among
/// those, machine code beats PTX, then code that fixes more AMD modes wins, and then the first.
///
/// An image that cannot be read is passed over. If no other image fits, its error is returned.
pub fn best_image<'a>(
    device: &DeviceInfo,
    images: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Image<'a>> {
    let mut readable = Vec::new();
    let mut unreadable = None;
    for bytes in images {
        match Image::parse(bytes) {
            Ok(image) => readable.push(image),
            Err(error) => _ = unreadable.get_or_insert(error),
        }
    }
    let fitting = readable.iter().filter(|image| device.target.runs(image.target()));
    // `max_by_key` returns the last of equals, so the search runs backwards.
    let best = fitting.rev().max_by_key(|image| device.target.suitability(image.target()));
    best.cloned().ok_or_else(|| {
        unreadable.unwrap_or_else(|| no_image_fits(device, readable.iter().map(Image::target)))
    })
}

/// The error for a `device` that runs none of the targets that some code was `built_for`.
#[cold]
#[doc(hidden)]
pub fn no_image_fits<'a>(
    device: &DeviceInfo,
    built_for: impl IntoIterator<Item = &'a Target>,
) -> Error {
    let built: Vec<String> = built_for.into_iter().map(Target::to_string).collect();
    let built = if built.is_empty() { "no device".into() } else { built.join(" and ") };
    let DeviceInfo { target, name, .. } = device;
    error!(
        IncompatibleImage,
        "the code was built for {built}, but the device is {target} ({name}); rebuild with {}",
        target.build_flag()
    )
}

#[cfg(test)]
mod tests {
    use alloc::format;

    use super::*;
    use crate::hal::{Kernel, QueueModel};
    use crate::image::Machine;

    struct AnyKernel;

    // SAFETY: it is never launched.
    unsafe impl Kernel for AnyKernel {
        fn max_threads(&self) -> u32 {
            1
        }
    }

    #[test]
    fn each_limit_of_a_launch_is_checked() {
        let limits = LaunchLimits {
            groups: [100, 10, 10],
            threads: 256,
            threads_by_dimension: [u32::MAX, u32::MAX, 4],
            shared_bytes: 64,
        };
        let refusal = |groups, threads, shared_bytes| {
            let shape =
                Launch { kernel: &AnyKernel, arguments: &[], groups, threads, shared_bytes };
            launch(&shape, &limits).err().map_or(String::new(), |error| error.to_string())
        };
        assert_eq!(refusal([100, 10, 10], [8, 8, 4], 64), "");
        for threads in [[257, 1, 1], [1, 1, 5], [1, 0, 1], [1 << 16, 1 << 16, 1]] {
            assert!(refusal([1; 3], threads, 0).contains("threads in a group"));
        }
        for groups in [[101, 1, 1], [1, 1, 11], [0, 1, 1]] {
            assert!(refusal(groups, [1; 3], 0).contains("such groups"));
        }
        assert!(refusal([1; 3], [1; 3], 65).contains("room for 64"));
    }

    #[test]
    fn the_newest_image_that_fits_is_chosen() {
        let device =
            DeviceInfo::new("B", Target::new(Machine::Nvptx, "sm_103"), QueueModel::InOrder);
        let best = |targets: &[&str]| {
            let texts: Vec<_> = targets.iter().map(|it| format!(".target {it}")).collect();
            match best_image(&device, texts.iter().map(String::as_bytes)) {
                Ok(image) => String::from_utf8_lossy(image.bytes()).into_owned(),
                Err(error) => error.to_string(),
            }
        };
        assert_eq!(best(&["sm_90", "unreadable", "sm_100", "sm_120"]), ".target sm_100");
        assert_eq!(best(&["sm_90 first", "sm_90 second"]), ".target sm_90 first");
        assert!(best(&["sm_120", "unreadable"]).contains("damaged"));
        assert!(
            best(&["sm_120", "sm_121"]).contains("sm_120 and sm_121, but the device is sm_103")
        );
    }
}
