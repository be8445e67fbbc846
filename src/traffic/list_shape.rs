//! The work of a list, judged by how long such lists take when they do not queue.

use std::time::Duration;

use super::prices::GET;

/// A list's garbage is collected on other cores, and after it has ended.
const LIST_WORK_PER_SECOND: f64 = 1.4;

/// A list that took longer than this has spent most of that time in a queue.
const MAX_LIST: f64 = 5.0;

/// The usual work of a list starts as the median of so many, so that one odd time does not set it.
const SEEDS: usize = 3;

/// Lists of one caller that select alike, and so cost alike.
#[derive(Default)]
pub struct ListShape {
    page: Option<f64>,
    /// The work of its first few first pages, in order of size.
    seeds: Vec<f64>,
    first_pages: f64,
    later_pages: f64,
    /// Later pages go where the first one went.
    pub was_absorbed: bool,
}

impl ListShape {
    /// How many pages its callers read of one list.
    pub fn usual_pages(&self) -> f64 {
        1.0 + self.later_pages / self.first_pages.max(1.0)
    }

    /// The work of one page. The estimate falls quickly and rises slowly, so it stays near the
    /// quickest of recent lists.
    pub fn weigh_page(&mut self, took: Duration, is_later: bool) -> f64 {
        let work = (LIST_WORK_PER_SECOND * took.as_secs_f64()).clamp(GET, MAX_LIST);
        let usual = self.page.unwrap_or(work);
        if is_later {
            self.later_pages += 1.0;
            return usual.min(work);
        }
        self.first_pages += 1.0;
        let usual = if self.seeds.len() < SEEDS {
            self.seeds.push(work);
            self.seeds.sort_by(f64::total_cmp);
            self.seeds[self.seeds.len() / 2]
        } else if work < usual {
            (work + usual) / 2.0
        } else {
            work.min(usual * 1.02)
        };
        self.page = Some(usual);
        usual.min(work)
    }
}
