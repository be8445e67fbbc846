//! Why a pod is left as it is.

use super::names::OPT_IN;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Skip {
    #[error("enrolment is turned off")]
    TurnedOff,
    #[error("agents are being given back")]
    GivingBack,
    #[error("its service account is in no chosen preset, and not in enroll.accounts")]
    OtherAccount,
    #[error("it is not a DaemonSet's pod on the host network")]
    NotAnAgent,
    #[error("no DaemonSet, Deployment or StatefulSet would replace it")]
    NotReplaced,
    #[error("it is one of kube-levee's own")]
    OurOwn,
    #[error("it is on the host network, and enroll.relays is false")]
    NoRelays,
    #[error("our Service for the pod network is not ready")]
    NoService,
    #[error("an egress NetworkPolicy selects it, and it lacks the annotation {OPT_IN}: \"true\"")]
    EgressPolicy,
    #[error("it sets HTTPS_PROXY, and lacks the annotation {OPT_IN}: \"true\"")]
    HttpsProxy,
    #[error("it or its workload has the annotation {OPT_IN}: \"false\"")]
    OptedOut,
    #[error("its node is not known")]
    NoNode,
    #[error("its node does not match enroll.nodeSelector")]
    NodeNotChosen,
    #[error("its node does not run Linux")]
    NotLinux,
    #[error("the relays' placement leaves its node out")]
    NoRelayWanted,
    #[error("the relay on its node is failing")]
    RelayFailing,
    #[error("the relay on its node reaches no apiserver")]
    RelayReachesNoApiserver,
    #[error("the relay on its node is not ready yet")]
    RelayUnproven,
    #[error("the relay on its node is not ready yet, and the one on {0} is failing")]
    RelayFailingElsewhere(String),
    #[error("our CA is not yet published in its namespace")]
    NoBundle,
    #[error("it does not mount its service account in the usual way")]
    OtherCredentials,
    #[error("it finds the apiserver through {0}")]
    OwnAddress(&'static str),
    #[error("kube-proxy is started by a shell or another program")]
    Wrapped,
    #[error("kube-proxy's kubeconfig is not a plain file of a ConfigMap")]
    KubeconfigUnreadable,
    #[error("kube-proxy's kubeconfig does not simply use the pod's token and CA")]
    KubeconfigUnusual,
}

impl Skip {
    /// Whether the operator has asked for this.
    pub fn is_chosen(&self) -> bool {
        matches!(
            self,
            Self::GivingBack
                | Self::OptedOut
                | Self::NodeNotChosen
                | Self::NoRelayWanted
                | Self::NoRelays
        )
    }

    /// Whether the pod merely shares its account with those that are meant, as Typha does with calico-node.
    pub fn is_a_bystander(&self) -> bool {
        matches!(self, Self::NotAnAgent | Self::NotReplaced | Self::OurOwn | Self::OtherAccount)
    }
}
