//! The one way to follow files: look at them at an interval, and load them when they have changed.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

/// Makes a value from files, and adds each file to the digests before it reads that file.
type Loader<T> = dyn Fn(&mut FileDigests) -> Result<T> + Send + Sync;

/// Its owner keeps the value, so files that are broken leave the old value in use.
pub struct FileFollower<T> {
    interval: Duration,
    load: Arc<Loader<T>>,
    /// What the owner's value was made from. Without this, the next look loads in any case.
    loaded_from: Option<FileDigests>,
    reported_problem: Option<String>,
}

/// What one look at the files has found.
#[derive(Debug, PartialEq, Eq)]
pub enum FileNews<T> {
    /// The files are as they were, or are broken in the way that has been reported.
    Nothing,
    Loaded(T),
    Broken(String),
}

impl<T: Send + 'static> FileFollower<T> {
    /// The first look loads the files, unless [`Self::starting_from`] says that they are known.
    pub fn new(
        interval: Duration,
        load: impl Fn(&mut FileDigests) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self { interval, load: Arc::new(load), loaded_from: None, reported_problem: None }
    }

    /// For an owner that has made its first value from these files.
    pub fn starting_from(self, files: FileDigests) -> Self {
        Self { loaded_from: Some(files), ..self }
    }

    /// Waits for one interval, and then looks.
    pub async fn next_look(&mut self) -> FileNews<T> {
        sleep(self.interval).await;
        self.look().await
    }

    /// Waits for one interval, or until `asked` is done. Returns whether it was asked.
    pub async fn until_due(&self, asked: impl Future) -> bool {
        timeout(self.interval, asked).await.is_ok()
    }

    /// Makes the next look load the files and report the result, even if nothing has changed.
    pub fn forget(&mut self) {
        self.loaded_from = None;
        self.reported_problem = None;
    }

    /// A load that has failed is tried at every look, because its cause may lie outside the files.
    pub async fn look(&mut self) -> FileNews<T> {
        let known = self.loaded_from.clone();
        let load = self.load.clone();
        let load_if_changed = move || {
            if known.is_some_and(|known| known.is_current()) {
                return Ok(None);
            }
            let mut files = FileDigests::default();
            let value = load(&mut files)?;
            anyhow::Ok(Some((value, files)))
        };
        // On another thread, a slow disk or a credential plugin cannot hold up any request.
        let loaded = spawn_blocking(load_if_changed).await;
        match loaded.unwrap_or_else(|error| Err(error.into())) {
            Ok(None) => FileNews::Nothing,
            Ok(Some((value, files))) => {
                self.loaded_from = Some(files);
                self.reported_problem = None;
                FileNews::Loaded(value)
            }
            Err(error) => self.note_problem(format!("{error:#}")),
        }
    }

    fn note_problem(&mut self, problem: String) -> FileNews<T> {
        self.loaded_from = None;
        if self.reported_problem.as_ref() == Some(&problem) {
            return FileNews::Nothing;
        }
        self.reported_problem = Some(problem.clone());
        FileNews::Broken(problem)
    }
}

/// The contents of some files at one moment. Names and times would not show a change, because the
/// kubelet swaps a symlink above the files.
#[derive(Clone, Debug, Default)]
pub struct FileDigests {
    digests: Vec<(PathBuf, u64)>,
    depends_on_time: bool,
}

impl FileDigests {
    /// Call this before reading the file, so that a change between the two is seen next time.
    pub fn add(&mut self, path: &Path) {
        self.digests.push((path.into(), digest(path)));
    }

    /// The same files may give another value later, so they are to be loaded at every look.
    pub fn add_the_time(&mut self) {
        self.depends_on_time = true;
    }

    fn is_current(&self) -> bool {
        !self.depends_on_time && self.digests.iter().all(|(path, seen)| digest(path) == *seen)
    }
}

fn digest(path: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    fs::read(path).ok().hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::{future::ready, os::unix::fs::symlink};

    use super::{FileNews::*, *};
    use crate::testing::{seconds, timed};

    /// Replaces `data/number` as the kubelet does.
    fn project(volume: &Path, contents: &str) {
        let version = volume.join(fastrand::u64(..).to_string());
        fs::create_dir(&version).unwrap();
        fs::write(version.join("number"), contents).unwrap();
        symlink(version, volume.join("next")).unwrap();
        fs::rename(volume.join("next"), volume.join("data")).unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn each_change_is_loaded_once_and_each_fault_is_reported_once() {
        let volume = tempfile::tempdir().unwrap();
        let volume = volume.path();
        let path = volume.join("data/number");
        project(volume, "1");
        let mut first_read = FileDigests::default();
        first_read.add(&path);
        let load = move |files: &mut FileDigests| {
            files.add(&path);
            let number: u32 = fs::read_to_string(&path)?.parse()?;
            if number == 0 {
                files.add_the_time();
            }
            Ok(number)
        };
        let mut follower = FileFollower::new(seconds(10), load).starting_from(first_read);
        assert_eq!(timed(follower.next_look()).await, (Nothing, seconds(10)));

        let broken = |text: &str| Broken(text.parse::<u32>().unwrap_err().to_string());
        for (contents, first_look, second_look) in [
            ("1", Nothing, Nothing),
            ("2", Loaded(2), Nothing),
            ("x", broken("x"), Nothing),
            ("", broken(""), Nothing),
            // The owner must hear that the fault is over, even though it has this value.
            ("2", Loaded(2), Nothing),
            ("0", Loaded(0), Loaded(0)),
            ("", broken(""), Nothing),
        ] {
            project(volume, contents);
            assert_eq!(follower.next_look().await, first_look, "{contents:?}");
            assert_eq!(follower.next_look().await, second_look, "{contents:?}");
        }

        assert_eq!(timed(follower.until_due(ready(()))).await, (true, seconds(0)));
        assert_eq!(timed(follower.until_due(sleep(seconds(11)))).await, (false, seconds(10)));
        follower.forget();
        assert_eq!(follower.look().await, broken(""));
    }
}
