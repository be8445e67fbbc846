//! Keeping all the mirrors together within their [`Budget`](super::budget::Budget).

use std::sync::Arc;

use super::{Live, Mirrors};

impl Mirrors {
    /// Frees what has gone unused for some calls.
    pub fn sweep(&self) {
        self.segments.sweep();
        self.all_live().iter().for_each(|live| live.update(|cache| cache.sweep()));
        self.forget_bridges();
    }

    /// They share the stores' part of the budget, and can be made again.
    pub(super) fn forget_bridges(&self) {
        self.all_live().iter().flat_map(|live| &live.resumes).for_each(|resumes| resumes.sweep());
    }

    /// To be called after a mirror has grown.
    pub(super) fn make_room(&self) {
        if self.budget.logs_exceed_it() {
            self.share_history();
        }
        if self.budget.is_exceeded() {
            self.shrink_stores();
        }
    }

    /// Gives each log its share by demand. A log may hold more until the room is needed.
    pub(super) fn share_history(&self) {
        let all = self.all_live();
        let is_short = self.budget.logs_exceed_it();
        let demands = Vec::from_iter(all.iter().map(|live| live.log_demand()));
        for (live, share) in all.iter().zip(self.budget.log_shares(&demands)) {
            live.update(|cache| {
                cache.set_shares(share, self.budget.snapshot_share(all.len()));
                if is_short {
                    cache.trim_log();
                }
            });
        }
    }

    /// First they lose their indexes. Then the mirror that has grown most goes, which need not be the
    /// one whose event was the last straw.
    fn shrink_stores(&self) {
        let all = self.all_live();
        all.iter().for_each(|live| live.update(|cache| cache.drop_indexes()));
        while self.budget.is_exceeded() {
            let grown = all.iter().filter_map(|live| Some((live.growth()?, live)));
            let Some((_, most)) = grown.max_by_key(|(growth, _)| *growth) else { break };
            most.evict();
        }
    }

    fn all_live(&self) -> Vec<Arc<Live>> {
        self.all().iter().filter_map(|mirror| mirror.live()).collect()
    }
}
