import { randomUUID } from 'node:crypto'
import { withOtherAmount } from './bodies.js'
import {
  type CheckFinding,
  fault,
  finding,
  holds,
  identityOf,
  type Judgement,
  type Result,
  unsure,
  valuesOf,
} from './judgement.js'
import * as probes from './probes.js'
import { type Credential, type Reply, type Sample, succeeded, Target } from './target.js'

interface CheckOptions extends Sample {
  /** Where the response has the id of what was created. */
  readonly idPointer: string | undefined
  /** Where the sample has its amount. */
  readonly amountPointer: string | undefined
  /** A second tenant's credential. */
  readonly otherTenant: Credential | undefined
}

interface Report {
  readonly result: Exclude<Result, 'skipped'>
  readonly requests: number
  readonly findings: readonly CheckFinding[]
}

/** Nine single requests, the bursts, and the hang-up with its follow-ups. */
export const MOST_REQUESTS = 9 + probes.BURSTS * probes.BURST_SIZE + 2 + probes.MOST_POLLS

export async function check(options: CheckOptions, onFinding: (finding: CheckFinding) => void): Promise<Report> {
  const target = new Target(options)
  const findings: CheckFinding[] = []
  for await (const found of probe(target, options)) {
    findings.push(found)
    onFinding(found)
  }
  const result = (['fault', 'could-not-tell'] as const).find((worst) =>
    findings.some((found) => found.result === worst),
  )
  return { result: result ?? 'holds', requests: target.sent, findings }
}

async function* probe(
  target: Target,
  { idPointer, amountPointer, otherTenant, body }: CheckOptions,
): AsyncGenerator<CheckFinding> {
  const [key, secondKey] = [randomUUID(), randomUUID()]
  const first = await target.send({ key })
  const unusable = !succeeded(first)
    ? 'The sample did not succeed, so nothing else was tried. Check the URL, body, headers and profile.'
    : idPointer &&
      !valuesOf(first).has(idPointer) &&
      `The response has no value at ${idPointer}, so nothing else was tried.`
  if (unusable) return yield finding('sample', 'The sample, with a new key.', [first], unsure(unusable))

  const retried = await target.send({ key })
  const second = await target.send({ key: secondKey })
  const identity = identityOf(first, second, [key, secondKey], idPointer)
  const baseline = { target, key, first, identity, runMs: Math.min(first.ms, succeeded(second) ? second.ms : first.ms) }
  const retry = probes.retry(baseline, retried)
  yield retry
  yield finding(
    'new-key',
    'The same body, under a new key.',
    [first, second],
    judgeNewKey(first, second, identity.fields, idPointer),
  )
  yield await probes.reorderedJson(baseline)
  const changed = withOtherAmount(body, amountPointer)
  yield otherTenant
    ? await probes.otherTenant(baseline, otherTenant, changed?.body)
    : finding('tenants', 'Nothing.', [], {
        result: 'skipped',
        explanation: 'Give a second credential with --other-header or --other-sign.',
      })
  // This probe is the last to use this key, because it may make a faulty endpoint overwrite the record.
  const reuse = await probes.changedAmount(baseline, changed)
  yield reuse
  yield await probes.badKey(baseline, 'missing')
  yield await probes.badKey(baseline, 'malformed')
  yield await probes.bursts(baseline)

  const marked = (reply: Reply): boolean => probes.isMarked(reply) || reply.status !== first.status
  yield await probes.hangUp(
    baseline,
    succeeded(retried) && marked(retried) ? marked : undefined,
    reuse.result === 'holds' ? changed?.body : undefined,
  )
}

function judgeNewKey(first: Reply, second: Reply, fields: readonly string[], idPointer: string | undefined): Judgement {
  if (!succeeded(second))
    return unsure('It was refused. The API may allow each reference only once, which hides what the key does.')
  if (fields.length > 0)
    return holds(
      `It ran as a new payment. Runs are told apart by ${fields.map((field) => field || 'the body').join(', ')}.`,
    )
  const sameId = idPointer && valuesOf(first).get(idPointer) === valuesOf(second).get(idPointer)
  if (sameId || probes.isMarked(second))
    return fault("It got the first request's result.", 'A second, intended payment of the same amount is never made.')
  return unsure('Both responses look alike, so runs cannot be told apart. Name the id with --id-pointer.')
}
