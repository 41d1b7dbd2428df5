/**
 * Judges a run of operations that wait, are undone and come in batches, by what the provider did, what handlers were
 * given, and what callers and the operator were told. It imports nothing from the product.
 */

/** An order is one key, until it expires. A run is one operation id of an order: a start-over begins another. */
export interface Entry {
  readonly order: string
  readonly at: number
}

interface OfRun extends Entry {
  readonly run: string
}

/** The handler was called. */
export interface Pass extends OfRun {
  readonly version: number
  readonly amount: number
  /** It differs between a route's requests. */
  readonly nonce: number
  /** When its process got the key. */
  readonly claimedAt: number
}

/** The handler came to a step, a wait or a batch. */
export interface Call extends OfRun {
  readonly step: string
  readonly reversal: 'undo' | 'unneeded' | 'none'
}

/** The work of a step or an undo began. */
export interface Start extends Call {
  /** What the provider got as its key. */
  readonly stepId: string
  readonly isRepeatable: boolean
  /** Only for an undo: the effect whose value it was given. */
  readonly undoes: number | undefined
  /** Its start cannot have been stored before this. */
  readonly askedAt: number
  /** From `askedAt` on, its process was closing, or had no background work and no call. */
  readonly wasResting: boolean
}

/** One line of the provider's book. */
export interface Effect extends Start {
  readonly id: number
  readonly declined: boolean
}

/** A wait gave the handler its result. */
export interface Wake extends OfRun {
  readonly name: string
  readonly value: string | undefined
  /** With no signal, it must last `ms` from the first call of the step `after`. A date has no such step. */
  readonly after: string | undefined
  readonly ms: number
}

/** `at` is when it was sent. With no `answeredAt`, it may or may not have been stored. */
interface Sent extends Entry {
  answeredAt?: number
}

/** Two signals with one value are repeats. */
export interface Signal extends Sent {
  readonly name: string
  readonly value: string
  /** Set if it had an id. */
  readonly run: string | undefined
  receipt?: 'delivered' | 'duplicate' | 'late' | 'conflicting'
}

export interface Cancel extends Sent {
  readonly undoes: boolean
  readonly by: 'handler' | 'caller'
  isAccepted?: boolean
}

export interface Progress {
  /** Also `absent`, `refused`, and `started`, which says only that the key is taken. */
  readonly state: string
  readonly value?: { readonly effects: readonly number[]; readonly amount: number } | undefined
  readonly reason?: string | undefined
  readonly meanwhile?: unknown
  readonly started?: boolean | undefined
}

/** What a caller, or a batch's handler, learnt of an order. `at` is when it asked. */
export interface Told extends Entry, Progress {
  readonly answeredAt: number
  readonly by: 'call' | 'get' | 'batch'
  /** Of the request, if there was one. */
  readonly amount: number | undefined
  /** The response, if it was a stored one. */
  readonly replay?: string | undefined
}

/** How the operator's tools show an order in the end. */
export interface Ending {
  readonly order: string
  readonly state: string
  readonly run: string
  readonly cause: string | undefined
  readonly stepInDoubt: string | undefined
  readonly cancel: { readonly undoes: boolean; readonly reason: string } | undefined
  readonly steps: readonly {
    readonly name: string
    readonly kind: string
    readonly state: string
    readonly id: string
    readonly reference: string | undefined
  }[]
  readonly signals: readonly { readonly name: string; readonly fate: string }[]
  /** With `problem`, `step` names a signal. */
  readonly contradictions: readonly { readonly step?: string | undefined; readonly problem?: string | undefined }[]
  readonly isListedAsContradicted: boolean
}

/** What was found in the end, under the id of a step that had its effect. */
export interface Finding {
  readonly order: string
  readonly step: string
  readonly found: { readonly order: string; readonly step: string | undefined } | undefined
}

export interface Observed {
  readonly passes: readonly Pass[]
  readonly calls: readonly Call[]
  readonly starts: readonly Start[]
  readonly effects: readonly Effect[]
  readonly wakes: readonly Wake[]
  readonly startsOver: readonly OfRun[]
  readonly signals: readonly Signal[]
  readonly cancels: readonly Cancel[]
  readonly told: readonly Told[]
  readonly endings: readonly Ending[]
  readonly findings: readonly Finding[]
  /** The new orders under the keys of items that expired, while every batch that lists them had started or seen them. */
  readonly expiredItems: readonly Entry[]
}

/** An item that only this one batch lists. */
export interface OwnItem {
  readonly batch: string
  readonly item: string
}

/** The reason that a handler gives when it cancels because of an error that proves nothing. */
export const CAUGHT = 'caught its way past'

/** What the clocks' steps and drift may take from a wait. */
const CLOCK_ERROR = 800

/** One order's part of what was observed. */
interface Order extends Observed {
  readonly ending: Ending | undefined
}

/** Each fault starts with its kind and a colon. */
export function audit(observed: Observed, ownItems: readonly OwnItem[] = []): string[] {
  const lists: [string, readonly { readonly order: string }[]][] = Object.entries(observed)
  const faults: string[] = []
  for (const name of new Set(lists.flatMap(([, entries]) => entries.map(({ order }) => order)))) {
    const own = Object.fromEntries(lists.map(([list, all]) => [list, all.filter(({ order }) => order === name)]))
    const order = { ...own, ending: own.endings?.[0] } as Order
    for (const check of CHECKS) for (const [kind, what] of check(order)) faults.push(`${kind}: ${name} ${what}`)
  }
  return [...faults, ...ownItems.flatMap((own) => checkItem(own, observed))]
}

type Faults = Iterable<readonly [kind: string, what: string]>

const CHECKS = [checkRuns, checkUndos, checkStarts, checkEnding, checkTrail, checkWaits, checkSignals, checkTold]

function* checkRuns({ passes, effects, startsOver, expiredItems }: Order): Faults {
  if (expiredItems.length > 0 && passes.length > 0) yield ['item started again', 'ran, though its batch had run it']
  for (const pass of passes) {
    const first = passes.find(({ run }) => run === pass.run) as Pass
    if (first.version !== pass.version) yield ['changed version', `ran as ${first.version}, then as ${pass.version}`]
    if (first.nonce !== pass.nonce || first.amount !== pass.amount) yield ['changed input', 'ran with two inputs']
  }
  for (const [at, effect] of effects.entries()) {
    const first = effects
      .slice(0, at)
      .find(({ run, step }) => (run === effect.run ? step === effect.step : !startsOver.some(isOf(run))))
    const kind = effect.undoes === undefined ? 'two effects' : 'two undos'
    if (first) yield [kind, `has effects ${first.id} and ${effect.id}, of ${effect.step}`]
  }
}

function* checkUndos({ effects, starts, cancels }: Order): Faults {
  for (const undo of starts.filter(isUndo)) {
    const steps = effects.filter((effect) => effect.run === undo.run && !isUndo(effect))
    const undone = steps.find(({ id }) => id === undo.undoes)
    const noReturn = steps.find(({ reversal }) => reversal === 'none')
    const late = steps.find(({ at }) => at > undo.at)
    const skipped = steps
      .slice(undone ? steps.indexOf(undone) + 1 : steps.length)
      .find(
        (step) => step.reversal === 'undo' && !effects.some(({ undoes, at }) => undoes === step.id && at <= undo.at),
      )
    if (`undo ${undone?.step}` !== undo.step) yield ['false undo', `began ${undo.step} with effect ${undo.undoes}`]
    if (!cancels.some(({ undoes, at }) => undoes && at <= undo.at)) yield ['false undo', 'was never cancelled']
    if (noReturn) yield ['undo past no return', `began ${undo.step}, and ${noReturn.step} has effect ${noReturn.id}`]
    if (late) yield ['undo past a doubt', `began ${undo.step} before ${late.step} had effect ${late.id}`]
    if (skipped) yield ['undo past a doubt', `began ${undo.step} while effect ${skipped.id} stood`]
  }
}

function* checkStarts({ starts, calls, cancels, told, effects, ending }: Order): Faults {
  for (const start of starts) {
    if (start.wasResting) yield ['start at rest', `began ${start.step} in a process that was to start nothing`]
    for (const { undoes, answeredAt = Infinity } of cancels.filter(({ isAccepted }) => isAccepted)) {
      const mayBeInDoubt = calls.some(
        ({ run, step, at }) => run === start.run && step === start.step && at <= answeredAt,
      )
      const isAllowed = undoes && (isUndo(start) || (start.isRepeatable && mayBeInDoubt))
      if (start.askedAt > answeredAt && !isAllowed) yield ['start after a cancel', `began ${start.step}`]
    }
  }
  // An order that is closed by hand may have a step in doubt.
  const end = ending?.cancel?.undoes === false ? undefined : told.find(isFinal)
  const late = end && effects.find(({ at }) => at > end.answeredAt)
  if (late) yield ['false answer', `was said to be ${end.state} before ${late.step} had effect ${late.id}`]
}

/** Wholly paid, wholly undone, closed by hand, or held with its doubt named. */
function* checkEnding(order: Order): Faults {
  const { ending, effects, cancels, calls, passes, startsOver, told } = order
  const { state = 'absent', run = '', cancel, cause, stepInDoubt } = ending ?? {}
  const standing = effects.filter(
    ({ id, declined, reversal }) =>
      !declined && reversal !== 'unneeded' && !effects.some(({ undoes }) => undoes === id),
  )
  const isFree = state === 'absent' || state === 'released'
  if ((isFree || (state === 'cancelled' && cancel?.undoes)) && standing.length > 0)
    yield ['half undone', `is ${state}, and effects [${standing.map(({ id }) => id)}] stand`]
  if (state === 'completed' && effects.some(isUndo)) yield ['half paid', 'is completed, and partly undone']
  if (state === 'unknown' && stepInDoubt === undefined && cause !== 'not-cancellable')
    yield ['unnamed doubt', `is held for ${cause}`]
  // A key is running from its route's claim on, and that route may die before it hands anything over.
  const showsStart = ({ state, by }: Told): boolean =>
    !['absent', 'released', 'refused'].includes(state) && !(state === 'running' && by === 'get')
  const wasTaken = passes.length > 0 || told.some(showsStart)
  if (isFree && wasTaken && startsOver.length === 0) yield ['lost start', `was started, and is ${state}`]

  const isAccepted = cancels.some(({ isAccepted }) => isAccepted)
  if (isAccepted && (!cancel || state === 'completed')) yield ['lost cancel', `was cancelled, and is ${state}`]
  const wasAskedFor = cancels.some(({ undoes }) => undoes === cancel?.undoes)
  if (cancel?.reason === CAUGHT || (cancel && !wasAskedFor && cancel.reason !== 'its batch'))
    yield ['false cancel', `was cancelled for "${cancel.reason}"`]
  const mayBePastReturn = state === 'completed' || calls.some(({ reversal }) => reversal === 'none')
  if (cancels.some(({ isAccepted }) => isAccepted === false) && !mayBePastReturn)
    yield ['false refusal', 'could not be cancelled']
  if (cause === 'not-cancellable' && !calls.some((call) => call.run === run && call.reversal === 'none'))
    yield ['false refusal', 'could not be cancelled by its handler']

  const wasClosedByHand = cancel?.undoes === false
  if (ending?.contradictions.some(({ problem }) => !problem) && !wasClosedByHand)
    yield ['false alarm', 'has a contradiction, and every verdict was true']
  if (ending && ending.contradictions.length > 0 !== ending.isListedAsContradicted)
    yield ['unlisted contradiction', `has ${ending.contradictions.length} contradictions`]
}

/** The operator's list of steps must agree with the provider's book, but for a doubt that it names. */
function* checkTrail({ ending, effects, findings }: Order): Faults {
  for (const { order, step, found } of findings) {
    if (found?.order !== order || found.step !== step) yield ['false trail', `is not found by the id of ${step}`]
  }
  if (!ending) return
  const own = effects.filter(isOf(ending.run))
  const steps = ending.steps.filter(({ kind }) => kind === 'step' || kind === 'undo')
  for (const effect of own) {
    const step = steps.find(({ name }) => name === effect.step)
    const isShown = step?.id === effect.stepId && (step.state === 'done' || step.state === 'in-doubt')
    if (!isShown) yield ['false trail', `shows ${effect.step} as ${step?.state}, and it has effect ${effect.id}`]
    else if (step.reference !== undefined && step.reference !== `ref-${effect.id}`)
      yield ['false trail', `gives effect ${effect.id} the reference ${step.reference}`]
  }
  for (const { name, state } of steps) {
    if (state === 'done' && !own.some(({ step }) => step === name)) yield ['false trail', `shows ${name} as done`]
    if (state === 'in-doubt' && ending.stepInDoubt !== name && ending.cancel?.undoes !== false)
      yield ['unnamed doubt', `is ${ending.state} with ${name} in doubt`]
  }
}

function* checkWaits({ wakes, calls, signals }: Order): Faults {
  for (const { run, name, value, at, after, ms } of wakes) {
    const first = wakes.find((other) => other.run === run && other.name === name)
    if (first?.value !== value) yield ['changed value', `got ${first?.value} from ${name}, then ${value}`]
    const from = calls.find((call) => call.run === run && call.step === after)?.at ?? 0
    if (value === undefined && at < from + ms - CLOCK_ERROR) yield ['early wake', `passed ${name} too soon`]
    const isSent = (signal: Signal): boolean => signal.name === name && signal.value === value && isFor(signal, run)
    if (value !== undefined && !signals.some(isSent)) yield ['stray signal', `got ${value} from ${name}`]
  }
}

function* checkSignals({ signals, wakes, ending }: Order): Faults {
  for (const signal of signals) {
    const { name, value, receipt, answeredAt = Infinity } = signal
    const about = `was told "${receipt}" of ${name} = ${value}`
    const woken = wakes.filter((wake) => wake.name === name && isFor(signal, wake.run))
    const problems = ending?.contradictions.filter(({ step }) => step === name).map(({ problem }) => problem) ?? []
    const repeats = signals.filter((other) => other !== signal && other.name === name && other.value === value)
    // Once a signal has been given up, the key starts afresh, and a repeat is a new signal.
    const wasGivenUp = problems.includes('no-operation')

    if (receipt === 'delivered' || receipt === 'duplicate') {
      const fates = ending?.signals.filter((one) => one.name === name).map(({ fate }) => fate) ?? []
      // A cancel may come between a wait and the run that would be given its value.
      const isOnItsWay =
        ending?.state === 'cancelled' ? fates.includes('taken') : ending?.state === 'unknown' && fates.length > 0
      const isListed = wasGivenUp || problems.includes('overtaken') || problems.includes('never-awaited')
      const isTaken = woken.some((wake) => wake.value === value)
      if (!isTaken && !isListed && !isOnItsWay) yield ['lost signal', `${about}, and nothing came of it`]
      if (wasGivenUp) continue
      if (woken.some((wake) => wake.value !== value))
        yield ['two winners', `${about}, and its wait gave another result`]
      if (receipt === 'delivered' && repeats.some((other) => other.receipt === receipt))
        yield ['false receipt', `${about} twice`]
      if (receipt === 'duplicate' && !repeats.some(({ at }) => at <= answeredAt))
        yield ['false receipt', `${about}, which is new`]
    } else if (receipt && !wasGivenUp) {
      const isTaken = woken.some((wake) => (receipt === 'late' ? wake.value !== undefined : wake.value === value))
      if (isTaken) yield ['two winners', `${about}, and its wait took a signal`]
      if (!problems.includes(receipt)) yield ['lost signal', `${about}, and no contradiction says so`]
      const other = repeats.find((repeat) => repeat.receipt && repeat.receipt !== receipt)
      if (other) yield ['false receipt', `${about}, and also "${other.receipt}"`]
    }
  }
  for (const { step, problem } of ending?.contradictions.filter(({ problem }) => problem) ?? []) {
    const sent = new Set(signals.filter(({ name }) => name === step).map(({ value }) => value))
    for (const { name, value } of wakes) if (name === step && value !== undefined) sent.delete(value)
    const listed = ending?.contradictions.filter((one) => one.step === step) ?? []
    if (listed.length > sent.size && !listed.some((one) => one.problem === 'no-operation'))
      yield ['false alarm', `has ${listed.length} contradictions of ${step}, such as "${problem}"`]
  }
}

function* checkTold({ told, ending, effects, passes, startsOver }: Order): Faults {
  const paid = effects.filter(isOf(ending?.run ?? '')).map(({ id }) => id)
  const amount = passes.find(isOf(ending?.run ?? ''))?.amount
  for (const one of told) {
    const { state, value, meanwhile, answeredAt, replay } = one
    const about = `was said to be ${state} by a ${one.by}`
    if (isFinal(one) && state !== ending?.state) yield ['false answer', `${about}, and is ${ending?.state}`]
    if (state === 'completed' && (`${value?.effects}` !== `${paid}` || value?.amount !== (one.amount ?? amount)))
      yield ['false answer', `${about} as ${JSON.stringify(value)}, and has effects [${paid}]`]
    if (meanwhile !== undefined && meanwhile !== one.order) yield ['leak', `${about}, with ${meanwhile}`]
    if (state === 'refused' && one.amount === amount && startsOver.length === 0 && one.by === 'batch')
      yield ['false answer', `${about}, and ran with that input`]
    if (one.by === 'batch' && !isFinal(one) && state !== 'refused' && !(state === 'released' && startsOver.length > 0))
      yield ['false answer', `${about} that had ended`]

    // A batch gives what it saw long ago.
    const later = told.filter(({ at, by, state }) => at > answeredAt && by !== 'batch' && state !== 'refused')
    const changed = later.find(
      (other) =>
        (isFinal(one) && other.state !== state && other.state !== 'started') ||
        (replay !== undefined && other.replay !== undefined && other.replay !== replay),
    )
    if (changed) yield ['changed answer', `${about}, and then ${changed.state} by a ${changed.by}`]
    if (replay !== undefined && !isFinal(one)) yield ['changed answer', `${about}, in a response that was stored`]
  }
  const beginners = told.filter(({ started, replay }) => started && replay === undefined)
  if (beginners.length > 1 + startsOver.length) yield ['false answer', `was begun by ${beginners.length} requests`]
}

/** A batch that is closed by hand takes with it each item that no process had got by then. */
function checkItem({ batch, item }: OwnItem, { cancels, starts, passes }: Observed): string[] {
  const closedAt = cancels.find(({ order, undoes, isAccepted }) => order === batch && !undoes && isAccepted)?.answeredAt
  const wasBegun = passes.some(({ order, claimedAt }) => order === item && claimedAt <= (closedAt ?? Infinity))
  const first = wasBegun ? undefined : starts.find(({ order }) => order === item)
  return first ? [`start after a cancel: ${item} began ${first.step}, and ${batch} had been closed`] : []
}

function isUndo({ undoes }: Start): boolean {
  return undoes !== undefined
}

function isFinal({ state }: Progress): boolean {
  return state === 'completed' || state === 'cancelled'
}

function isOf(wanted: string): (entry: OfRun) => boolean {
  return ({ run }) => run === wanted
}

function isFor(signal: Signal, run: string): boolean {
  return signal.run === undefined || signal.run === run
}
