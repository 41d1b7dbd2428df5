import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { reordered } from './bodies.js'
import type { Identity } from './judgement.js'
import { type CheckFinding, fault, finding, holds, type Judgement, unsure } from './judgement.js'
import { type Credential, type Reply, succeeded, type Target } from './target.js'

export const BURSTS = 3
export const BURST_SIZE = 8
export const MOST_POLLS = 6

/** What the first requests showed. */
interface Baseline {
  readonly target: Target
  readonly key: string
  readonly first: Reply
  readonly identity: Identity
  /** The quickest that a run was. */
  readonly runMs: number
}

const PAID_TWICE = 'A caller who retries after a timeout pays twice.'
const NO_ID = 'The responses do not show whether it ran again. Name the id with --id-pointer.'
const NEITHER = 'The answer was neither a success nor a refusal of the key.'

const refusesKey = ({ status, body }: Reply): boolean =>
  status === 409 || status === 422 || (status === 400 && /idempoten|key/i.test(body))

export function isMarked({ headers }: Reply): boolean {
  return Object.entries(headers).some(([name, value]) => /idempoten.*(replay|cache)/.test(name) && value !== 'false')
}

/** For a request that must get the first one's result. */
function expectReplay({ first, identity }: Baseline, reply: Reply, ifRefused: Judgement): Judgement {
  if (!succeeded(reply)) return refusesKey(reply) ? ifRefused : unsure(NEITHER)
  const likeness = identity.compare(first, reply)
  if (likeness === 'cannot-tell') return unsure(NO_ID)
  return likeness === 'same-run' ? holds("It got the first request's result.") : fault('It ran again.', PAID_TWICE)
}

export function retry(baseline: Baseline, reply: Reply): CheckFinding {
  const refused = fault(
    'It was refused, though the first request had finished.',
    'A caller whose response was lost cannot learn what happened.',
  )
  return finding(
    'retry',
    'The sample again, with its key.',
    [baseline.first, reply],
    expectReplay(baseline, reply, refused),
  )
}

export async function reorderedJson(baseline: Baseline): Promise<CheckFinding> {
  const body = reordered(baseline.target.sample.body)
  const reply = await baseline.target.send({ key: baseline.key, body })
  const refused = fault(
    'It was taken for a different request.',
    'A retry that serialises its body anew is refused, and its caller may pay again under a new key.',
  )
  return finding(
    'reordered-json',
    `The same key and values, written as ${body.trim().slice(0, 200)}`,
    [reply],
    expectReplay(baseline, reply, refused),
  )
}

export async function changedAmount(
  { target, key, first, identity }: Baseline,
  changed: { pointer: string; body: string } | undefined,
): Promise<CheckFinding> {
  if (!changed)
    return finding(
      'changed-amount',
      'Nothing.',
      [],
      unsure('The sample has no amount that could be found. Name it with --amount-pointer.'),
    )
  const reply = await target.send({ key, body: changed.body })
  const judge = (): Judgement => {
    if (!succeeded(reply)) return refusesKey(reply) ? holds('It was refused.') : unsure(NEITHER)
    if (identity.compare(first, reply) === 'another-run')
      return fault('It ran as a new payment under a used key.', 'One key can pay twice.')
    return fault(
      'It was answered with a success.',
      'A caller who reuses a key by mistake is told that a different payment was made.',
    )
  }
  return finding('changed-amount', `The same key, with 1 added to ${changed.pointer}.`, [reply], judge())
}

export async function badKey({ target }: Baseline, kind: 'missing' | 'malformed'): Promise<CheckFinding> {
  const reply = await target.send({ key: kind === 'missing' ? undefined : `${randomUUID()} ${'x'.repeat(300)}` })
  const cost =
    kind === 'missing'
      ? 'A caller who leaves the key out pays again on every retry.'
      : 'A key that is cut short or dropped on the way protects nothing.'
  const judgement = succeeded(reply)
    ? fault('It ran.', cost)
    : [400, 422, 428].includes(reply.status)
      ? holds('It was refused.')
      : unsure(NEITHER)
  return finding(
    `${kind}-key`,
    `The sample, with ${kind === 'missing' ? 'no key' : 'a key of 337 characters that has a space'}.`,
    [reply],
    judgement,
  )
}

export async function bursts({ target, identity }: Baseline): Promise<CheckFinding> {
  const sent = `${BURST_SIZE} copies at once under one new key, up to ${BURSTS} times.`
  let doubt: CheckFinding | undefined
  let replies: Reply[] = []
  for (let burst = 0; burst < BURSTS; burst++) {
    replies = await target.sendTogether({ key: randomUUID() }, BURST_SIZE)
    const [one, ...others] = replies.filter(succeeded)
    const likenesses = others.map((other) => one && identity.compare(one, other))
    if (likenesses.includes('another-run')) {
      return finding(
        'burst',
        sent,
        replies,
        fault('More than one copy ran.', 'A double click, or a retry that overtakes its original, pays twice.'),
      )
    }
    if (likenesses.includes('cannot-tell')) doubt = finding('burst', sent, replies, unsure(NO_ID))
    else if (!one || replies.some((reply) => !succeeded(reply) && ![409, 423, 425].includes(reply.status))) {
      doubt = finding('burst', sent, replies, unsure('Some copies failed, and a failure does not show whether it ran.'))
    }
  }
  return (
    doubt ?? finding('burst', sent, replies, holds('One copy ran. The others got its result, or were told to wait.'))
  )
}

/**
 * The first response is never seen, so a second run shows only by a missing mark of a replay or, where replays have no
 * mark, by the key being free for `otherBody`.
 */
export async function hangUp(
  { target, runMs }: Baseline,
  marked: ((reply: Reply) => boolean) | undefined,
  otherBody: string | undefined,
): Promise<CheckFinding> {
  const key = randomUUID()
  const found = (replies: Reply[], judgement: Judgement): CheckFinding =>
    finding(
      'hang-up',
      `The sample under a new key, hanging up after ${Math.ceil(runMs / 2)} ms; then that key again.`,
      replies,
      judgement,
    )
  if (!marked && !otherBody)
    return {
      ...found([], unsure('Replays carry no mark and reused keys are not refused, so a second run would not show.')),
      sent: 'Nothing.',
    }
  await target.sendAndHangUp({ key }, Math.ceil(runMs / 2))
  await sleep(200 + 2 * runMs)
  const forgotten =
    runMs >= 10
      ? fault('The key was forgotten when its caller hung up in mid-run.', PAID_TWICE)
      : unsure(
          'The key was free afterwards, but the endpoint is so quick that the first request may never have started.',
        )
  if (!marked && otherBody) {
    const other = await target.send({ key, body: otherBody })
    if (!refusesKey(other)) return found([other], succeeded(other) ? forgotten : unsure(NEITHER))
  }
  let reply = await target.send({ key })
  for (let poll = 1; poll < MOST_POLLS && reply.status === 409; poll++) {
    await sleep(poll * (200 + runMs))
    reply = await target.send({ key })
  }
  if (reply.status === 409)
    return found(
      [reply],
      fault(
        'The key was still held long after the run should have ended.',
        'A caller who timed out cannot learn what happened.',
      ),
    )
  if (!succeeded(reply)) return found([reply], unsure(NEITHER))
  return found([reply], !marked || marked(reply) ? holds('The retry got the stored result.') : forgotten)
}

export async function otherTenant(
  { target, key, first, identity }: Baseline,
  credential: Credential,
  otherBody: string | undefined,
): Promise<CheckFinding> {
  const copy = await target.send({ key, credential })
  // A guard that knows callers only by their credentials must take an exact copy for a retry after a rotation.
  const other = refusesKey(copy) && otherBody ? await target.send({ key, credential, body: otherBody }) : undefined
  const reply = other ?? copy
  const judge = (): Judgement => {
    if (refusesKey(reply))
      return fault(
        "It was refused because of the first caller's key.",
        "One customer's order numbers can block another's payments.",
      )
    if (!succeeded(reply)) return unsure('The second credential was not accepted.')
    const likeness = isMarked(reply) ? 'same-run' : identity.compare(first, reply)
    if (likeness === 'cannot-tell') return unsure(NO_ID)
    if (likeness === 'another-run')
      return holds(
        other
          ? 'An exact copy was refused, as a retry under a new credential must be. Another amount ran as a payment of its own.'
          : 'It ran as a payment of its own.',
      )
    return fault(
      "It got the first caller's response.",
      "One customer reads another's payment, and its own is never made.",
    )
  }
  const sent = `The first request's key and body, with the second credential${other ? '; then another amount' : ''}.`
  return finding('tenants', sent, other ? [copy, other] : [copy], judge())
}
