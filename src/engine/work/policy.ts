import { compileIgnored, type Ignored } from '../../fingerprint/ignored.js'
import type { WorkTerms } from '../claiming/request.js'
import { checkFunction, type Duration, toFlag, toMilliseconds } from '../options.js'
import { NoTransactionsError } from '../storage/store.js'

/** Says that an error proves that the work had no effect, with `'not-executed'` or `true`. Anything else is no proof. */
export type ClassifyError = (error: unknown) => 'not-executed' | 'unknown' | boolean | undefined

/** What a route and a `once` call have in common. Each can be set there, or for all on the guard or `createOnce`. */
export interface WorkPolicy {
  /** How long a key lasts from its claim. Default 90 days. */
  readonly retention?: Duration | undefined
  /** How long an attempt may run before its key is held, and a duplicate may wait. Default 2 min. */
  readonly timeout?: Duration | undefined
  /** How long past the timeout a request may still be under way. Default 5 min. */
  readonly grace?: Duration | undefined
  /** Fields that change between retries: top-level names, or JSON pointers in which `*` is every item. */
  readonly ignore?: readonly string[] | undefined
  /** Your word that every effect is inside a step. The code between steps may run again. */
  readonly resumable?: boolean | undefined
  /** The provider deduplicates by the operation id for this long. Within that time, work in doubt runs again. */
  readonly repeatable?: Duration | undefined
  /** For work whose only effect is what it writes through `operation.transaction`. */
  readonly transaction?: boolean | undefined
  readonly classifyError?: ClassifyError | undefined
}

export const WORK_POLICY_NAMES = [
  'retention',
  'timeout',
  'grace',
  'ignore',
  'resumable',
  'repeatable',
  'transaction',
  'classifyError',
] as const

export interface ResolvedPolicy {
  readonly terms: WorkTerms
  readonly ignore: readonly string[]
  readonly ignored: Ignored
  readonly classifyError: ClassifyError | undefined
}

/** Each says how the work has its effects, so a route or a call can have only one. */
const KINDS_OF_WORK = ['resumable', 'transaction', 'repeatable'] as const

/** Checks the options of one route or call, and fills in the rest from `shared` and the defaults. */
export function resolvePolicy(shared: WorkPolicy, own: WorkPolicy, hasTransactions: boolean): ResolvedPolicy {
  const kind = kindOf(own) ?? KINDS_OF_WORK.find((name) => name === kindOf(shared) && own[name] === undefined)
  if (kind === 'transaction' && !hasTransactions) throw new NoTransactionsError()
  const classifyError = own.classifyError ?? shared.classifyError
  checkFunction('classifyError', classifyError)
  if (kind === 'resumable' && own.classifyError) {
    throw new TypeError('With resumable: true, classifyError belongs on the step whose errors it knows')
  }
  const ignore = own.ignore ?? shared.ignore ?? []
  return {
    terms: {
      resumable: kind === 'resumable',
      transactional: kind === 'transaction',
      timeoutMs: toMilliseconds('timeout', own.timeout ?? shared.timeout ?? 120_000),
      graceMs: toMilliseconds('grace', own.grace ?? shared.grace ?? 300_000, 0),
      retentionMs: toMilliseconds('retention', own.retention ?? shared.retention ?? 90 * 86_400_000),
      repeatableMs:
        kind === 'repeatable' ? toMilliseconds('repeatable', own.repeatable ?? shared.repeatable ?? 0, 0) : 0,
    },
    ignore,
    ignored: compileIgnored(ignore),
    classifyError: kind === 'resumable' ? undefined : classifyError,
  }
}

function kindOf(policy: WorkPolicy): (typeof KINDS_OF_WORK)[number] | undefined {
  const [kind, other] = KINDS_OF_WORK.filter((name) =>
    name === 'repeatable' ? policy.repeatable !== undefined : toFlag(name, policy[name]),
  )
  if (!other) return kind
  const advice =
    kind === 'resumable'
      ? `put ${other} on the step that it is true of`
      : 'a transaction is never in doubt, so drop repeatable'
  throw new TypeError(`${kind} and ${other} cannot both be set: ${advice}`)
}
