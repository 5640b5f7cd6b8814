// The shapes that the page's modules share. Times are in nanoseconds.

/** What the libraries in `vendor` define. */
declare const uPlot: any, d3: any;

/** What happened in one `period` to the blocks that one `owner` had allocated from one `stack` in the period `born`. */
type Cells = Record<"space" | "stack" | "owner" | "born" | "period", Int32Array>
  & Record<"blocks" | "bytes" | "goneBytes" | "leftBytes" | "shortLived", Float64Array>;
/** What a stack held at the peak of a process, or of all if that is -1. */
type Peaks = Record<"space" | "process" | "stack", Int32Array> & { bytes: Float64Array };
type Side = { cells: Cells; peaks: Peaks };

type Frame = { label: number; file: string; line: number; isRuntime: boolean; isPython: boolean; source: string | null };
type Span = [process: number, tid: number, depth: number, stack: number, start: number, end: number];
type ByStack = [stack: number, bytes: number][];
type Resident = { time: number; bytes: number; parts: [string, number][]; mappings: ByStack; untouched: ByStack };
type Process = {
  pid: number; rank: number | null; host: string; command: string; ending: string; count: number;
  peakResident: number | null; resident: Resident | null; threadNames: Record<string, string>;
};
type Finding = {
  kind: string; title: string; details: string[]; space: string | null; stack: number | null;
};
type Spread = { minimum: number; median: number; maximum: number; outlier_rank: number | null };
type Invocation = { name: string; args: { name: string; value: unknown }[] | null };
type SlowCall = Invocation & {
  duration_ns: number; off_cpu_ns: number | null; p50_ns: number; time_ns: number; pid: number; tid: number; rank: number | null;
  callers: Invocation[]; replay: string | null;
};

type Overview = {
  trace: string; filters: [flag: string, value: string][]; warnings: string[]; leaks: string | null;
  isCompared: boolean; isRunning: boolean; isSampled: boolean;
  /** By space. */
  recorded: boolean[]; devices: string[][];
  curveTimes: number[]; curves: Record<string, number[]>;
  processes: Process[];
  job: { ranks: ({ rank: number; host: string } & Record<string, number>)[]; spreads: Record<string, Spread> } | null;
  rankFigures: [heading: string, key: string][];
  functions: ({ name: string } & Record<string, number | null>)[];
  slowest: SlowCall[];
  start: { space: string | null; measure: string | null; direction: string; frames: string };
};
type Figures = {
  moments: number[]; owners: [process: number, tid: number | null][]; spans: Span[];
  resident: [moment: number, process: number, bytes: number][];
  hasProcesses: boolean; hasTimedCalls: boolean; leftOut: number;
};

/** All that the URL says. `from` and `to` are indices of moments, and -1 is none of the others. */
type State = {
  from: number; to: number; rank: number; process: number; thread: number; stack: number; zoom: number; compare: number;
  space: string; measure: string; direction: string; frames: string; search: string; focus: string;
};

/** The keys are those of `--by`, and `held` and `grew`. A measure that is not known is missing. */
type Sums<T> = Record<string, T | undefined>;
/** What the views are drawn from. */
type Selected = {
  state: State;
  /** By owner: 1 if it is selected. */
  owners: Uint8Array;
  /** By space. */
  totals: Sums<number>[];
  /** By stack, in the chosen space. */
  stacks: Sums<Float64Array>;
  /** The chosen measure if it is known, and else another. */
  measure: string;
  /** That measure by stack in the old trace, while the two are compared. */
  old: Float64Array | null;
};

type Tree = {
  /** By node. Node 0 is the root, and each other comes after its parent. A missing child or sibling is 0. */
  parent: Int32Array; frame: Int32Array; label: Int32Array; firstChild: Int32Array; sibling: Int32Array;
  /** By node: whether no node above it has its label, and the frame to blame for a stack that ends there. */
  isOutermost: Uint8Array; blamed: Int32Array;
  /** By stack: its innermost node, and the frame to blame. */
  leaf: Int32Array; blamedOf: Int32Array;
};
/** An amount by node: that of the stacks which end there, and that of all which pass. */
type Weights = { own: Float64Array; total: Float64Array };

/** The nodes that one path of labels leads to, from the root or from the stacks' inner ends. The root's label is -1. */
type Branch = {
  label: number; depth: number;
  /** The nodes whose weights it has: its own, or from the bottom up those at which its stacks end. */
  sources: Int32Array;
  /** Only from the bottom up, until it is split: for each source, the node one level further. */
  next: Int32Array | null;
  /** Null until it is split. From the bottom up, `ending` has the sources that are in no child. */
  children: Branch[] | null; ending: Int32Array;
};
/** One box of a flame graph. A label of -2 is what is too small to draw. */
type Flame = { label: number; path: number[]; branch: Branch; value: number; old: number; children: Flame[] };

type Column<Row> = {
  heading: string;
  value: (row: Row) => string | number | null | undefined;
  /** Makes it a column of numbers. */
  show?: (value: number) => string;
  cell?: (row: Row) => Node;
  /** Whether its numbers can be added up, and whether its text may wrap. */
  adds?: boolean; isWide?: boolean;
};
