/** Judges a run by what callers and handlers saw, and what the provider did. It imports nothing from the product. */

/** What a caller wants done. */
export interface Job {
  readonly tenant: string
  readonly key: string
  readonly amount: number
}

export interface Asked extends Job {
  readonly id: number
  readonly sentAt: number
  /** When its handler returned, if it ran. */
  workEndedAt?: number
  /** Set if it ran in observe mode. `recordedAt` is when its work began, if its claim had been written by then. */
  observed?: { readonly since: number; readonly recordedAt: number | undefined }
  answer?: Answer
}

/** A 202 says that the job will finish with no retry. The body of a result lists its effects: `"effects":[1,2]`. */
export interface Answer {
  readonly at: number
  readonly status: number
  readonly body: string
  readonly replayed: boolean
  readonly provisional: boolean
}

/** One line of the provider's book. A decline is one too. Work without steps has the one step `pay`. */
export interface Effect extends Job {
  readonly id: number
  readonly at: number
  /** What it did, whatever the code calls the step. `cancel` undoes the steps before it, so the key may start over. */
  readonly step: string
  /** The effects that its run had been given by earlier steps. */
  readonly after: readonly number[]
  readonly declined: boolean
  /** Undefined for a defined operation, whose runs belong to no request. */
  readonly requestId: number | undefined
}

/** What a step gave to a run. `by` differs between all those who could have recorded it. */
export interface StepValue extends Job {
  readonly step: string
  readonly effect: number
  readonly by: string
}

export interface Observed {
  readonly requests: readonly Asked[]
  readonly effects: readonly Effect[]
  readonly values: readonly StepValue[]
  /** What the product reported as a contradiction, or as a record that it could not write or read. */
  readonly alarms: readonly string[]
  /** Whatever was still open or waiting, long after the faults had stopped. */
  readonly leftOver: readonly string[]
  /** An owner that answers sooner than this after its work claims to have saved the outcome. */
  readonly saveTimeoutMs: number | undefined
  /** False where orders can outlast the grace period, and operators force their verdicts. */
  readonly verdictsAreTrue: boolean
  /** A key that has two stored names may be answered with 409 while a claim under its other name is settled. */
  readonly hasTwoNames: boolean
}

/** The effects of one key from its start, or from a start-over, to the next start-over. */
type Chain = readonly Effect[]

const SAYS_THIS_REQUEST_DID_NOT_RUN = /KEY_REUSED|STORE_UNAVAILABLE/
const SAYS_NOTHING_HAPPENED = /rate limited|nothing was sent/
const STARTS_OVER = /"startsOver":true/

/** Each fault starts with its kind and a colon. */
export function audit(observed: Observed): string[] {
  const chains = chainsOf(observed.effects)
  return [
    ...chains.flatMap((chain) => checkChain(chain, observed)),
    ...checkValues(observed),
    ...observed.requests.flatMap((asked) => checkAnswer(asked, chains, observed)),
    ...observed.alarms.map((what) => `false alarm: ${what}`),
    ...observed.leftOver.map((what) => `never settled: ${what}`),
  ]
}

/** In observe mode every request runs. But once a run is recorded, no guarded request may run because of its effect. */
export function auditRollout({ requests, effects, alarms, leftOver }: Observed): string[] {
  const askerOf = ({ requestId }: Effect): Asked | undefined => requests.find(({ id }) => id === requestId)
  const doubles = effects.flatMap((effect) => {
    const asked = askerOf(effect)
    if (!asked || asked.observed) return []
    const first = effects.find((other) => {
      const { observed } = askerOf(other) ?? {}
      const wasKnown = observed ? (observed.recordedAt ?? Infinity) < asked.sentAt : other.id < effect.id
      return isOfKey([other], effect) && wasKnown
    })
    return first ? [`two effects: ${effect.tenant}/${effect.key} has effects ${first.id} and ${effect.id}`] : []
  })
  const answers = requests.flatMap((asked) => {
    const { id, answer, observed } = asked
    if (!answer) return []
    const got = `request ${id} got ${answer.status} ${answer.body}`
    if (observed && (answer.replayed || answer.provisional)) return [`changed answer: ${got}, in observe mode`]
    const named = effects.find((effect) => `${effect.id}` === effectsIn(answer))
    return isResult(asked) && !(named && isOfKey([named], asked)) ? [`false answer: ${got}`] : []
  })
  return [
    ...doubles,
    ...answers,
    ...alarms.map((what) => `false alarm: ${what}`),
    ...leftOver.map((what) => `never settled: ${what}`),
  ]
}

/** Whether the caller has its key's one result. */
export function isFinal(asked: Asked): boolean {
  return isResult(asked) && !STARTS_OVER.test(asked.answer?.body ?? '')
}

function isResult({ answer }: Asked): boolean {
  return answer !== undefined && !answer.provisional && [200, 201, 402].includes(answer.status)
}

function chainsOf(effects: readonly Effect[]): Chain[] {
  const chains: Effect[][] = []
  for (const effect of effects) {
    const open = chains.find((chain) => isOfKey(chain, effect) && !isCancelled(chain))
    if (open) open.push(effect)
    else chains.push([effect])
  }
  return chains
}

function checkChain(chain: Chain, { requests }: Observed): string[] {
  const faults: string[] = []
  for (const [position, effect] of chain.entries()) {
    const earlier = chain.slice(0, position)
    const first = earlier.find(({ step }) => step === effect.step)
    const about = `${effect.step} of ${effect.tenant}/${effect.key}`
    if (first) faults.push(`two effects: ${about} has effects ${first.id} and ${effect.id}`)
    else if (`${effect.after}` !== idsOf(earlier) || earlier.some(({ amount }) => amount !== effect.amount)) {
      faults.push(`out of order: ${about} came after [${idsOf(earlier)}], and its run knew of [${effect.after}]`)
    }
  }
  if (!isCancelled(chain) && !requests.some((asked) => isOfKey(chain, asked) && isFinal(asked))) {
    faults.push(`lost answer: nobody learnt of effects [${idsOf(chain)}]`)
  }
  return faults
}

function checkValues({ values, effects }: Observed): string[] {
  return values.flatMap((value) => {
    const about = `${value.step} of ${value.tenant}/${value.key}`
    const effect = effects.find(({ id }) => id === value.effect)
    if (!effect || !isSameJob(effect, value) || effect.step !== value.step) {
      return [`false value: ${about} gave effect ${value.effect}, which is not its own`]
    }
    const first = values.find((other) => other.effect === value.effect)
    return first?.by === value.by ? [] : [`changed value: ${about} gave the value of ${first?.by}, then of ${value.by}`]
  })
}

function checkAnswer(asked: Asked, chains: readonly Chain[], observed: Observed): string[] {
  const { id, answer } = asked
  if (!answer) return []
  const own = chains.filter((chain) => isOfKey(chain, asked))
  const got = `request ${id} got ${answer.status} ${answer.body}`
  const faults: string[] = []

  if (isFalseDenial(asked, answer, own, observed)) faults.push(`false denial: ${got}, of work that ran`)
  const named = effectsIn(answer)?.split(',') ?? []
  const foreign = observed.effects.find((effect) => named.includes(`${effect.id}`) && effect.tenant !== asked.tenant)
  if (foreign) faults.push(`leak: request ${id} of ${asked.tenant} got the response of ${foreign.tenant}`)
  if (isResult(asked) && !isTrueResult(asked, answer, own)) {
    faults.push(`false answer: ${got}, and its key has [${own.map(idsOf).join('], [')}]`)
  }
  if (answer.status === 202 && !hasEnded(asked, own, observed)) faults.push(`lost start: ${got}, and it never ended`)
  const changed = isFinal(asked) ? answerThatDiffers(asked, answer, observed) : undefined
  if (changed) {
    const later = `${changed.answer?.status} ${changed.answer?.body.slice(0, 90)}`
    faults.push(`changed answer: ${got}, and then request ${changed.id} got ${later}`)
  }
  return faults
}

function isFalseDenial(asked: Asked, answer: Answer, own: readonly Chain[], { verdictsAreTrue }: Observed): boolean {
  if (answer.provisional) return false
  const isItsOwn = ({ requestId }: Effect): boolean => requestId === asked.id
  if (SAYS_THIS_REQUEST_DID_NOT_RUN.test(answer.body)) return own.flat().some(isItsOwn)
  if (!SAYS_NOTHING_HAPPENED.test(answer.body)) return false
  const standing = own.filter((chain) => !isCancelled(chain.filter(({ at }) => at <= answer.at))).flat()
  return standing.some((effect) => isItsOwn(effect) || (verdictsAreTrue && effect.at < asked.sentAt))
}

/** A result names every effect that its operation ever has, so none is in doubt, skipped or still to come. */
function isTrueResult(asked: Asked, answer: Answer, own: readonly Chain[]): boolean {
  const standing = own.find((chain) => !isCancelled(chain)) ?? []
  const named = effectsIn(answer)
  const chain = own.find((one) => idsOf(one) === named) ?? (named === '' ? [] : undefined)
  if (!chain || chain.some(({ amount }) => amount !== asked.amount)) return false
  if (chain.some(({ declined }) => declined) !== (answer.status === 402)) return false
  return STARTS_OVER.test(answer.body) ? isCancelled(chain) : idsOf(standing) === named
}

function hasEnded(asked: Asked, own: readonly Chain[], { requests }: Observed): boolean {
  const wasCancelled = own.some((chain) => isCancelled(chain) && chain[0]?.amount === asked.amount)
  return wasCancelled || requests.some((other) => isSameJob(other, asked) && isFinal(other))
}

function answerThatDiffers(asked: Asked, answer: Answer, observed: Observed): Asked | undefined {
  const { requests, saveTimeoutMs, hasTwoNames } = observed
  const wasQuick = saveTimeoutMs !== undefined && answer.at - (asked.workEndedAt ?? answer.at) < saveTimeoutMs
  if (!answer.replayed && !wasQuick) return undefined
  return requests.find((later) => {
    if (!later.answer || later.sentAt < answer.at || !isSameJob(later, asked)) return false
    const { status, body } = later.answer
    if (status === 503 || status === 202 || (hasTwoNames && status === 409)) return false
    return !isFinal(later) || effectsIn(later.answer) !== effectsIn(answer) || (answer.replayed && body !== answer.body)
  })
}

function effectsIn({ body }: Answer): string | undefined {
  return /"effects":\[([\d,]*)\]/.exec(body)?.[1]
}

function idsOf(chain: Chain): string {
  return `${chain.map(({ id }) => id)}`
}

function isCancelled(chain: Chain): boolean {
  return chain.at(-1)?.step === 'cancel'
}

function isOfKey([first]: Chain, { tenant, key }: Job): boolean {
  return first?.tenant === tenant && first.key === key
}

function isSameJob(a: Job, b: Job): boolean {
  return a.tenant === b.tenant && a.key === b.key && a.amount === b.amount
}
