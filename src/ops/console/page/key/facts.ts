/** What a key's page says of it. */
import type { KeyDetail, KeyJson, ResponseJson } from '../../present.js'
import { type Child, card, errorBox, h } from '../kit/dom.js'
import { causeOf, errorOf, timeOf } from '../kit/words.js'

const LONGEST_BODY = 20_000

const MEANING: Record<KeyJson['state'], string> = {
  unknown: 'Money may have moved. Retries are held until this key is settled.',
  running: 'An attempt is at work on this key now.',
  completed: 'The work is done, and never runs again with this key.',
  paused: 'Nothing is in doubt. It goes on from its last finished step when its caller retries.',
  released: 'It counts as not executed. The next retry runs the work.',
}

export function meaningOf({ state, cause, stepInDoubt, resumedBy, resumesAt, markedTaken }: KeyJson): string {
  if (markedTaken) return 'A person has marked it as taken. Nothing runs with this key, and its retries get 409.'
  if (cause === 'keeps-failing')
    return 'Nothing is in doubt, but it failed so often that the background has stopped trying.'
  if (cause === 'steps-changed') return 'The code does not match the steps below. Roll it back, and the key can resume.'
  if (cause === 'queued') return 'Nothing has failed. It starts in the background once its tenant has room.'
  if (state === 'unknown' && stepInDoubt !== null) {
    const background = resumesAt ? ' The background is still trying to settle it.' : ''
    return `The step “${stepInDoubt}” may have moved money. No later step starts until it is settled.${background}`
  }
  if (state === 'paused' && resumedBy === 'background') {
    return 'Nothing is in doubt. It goes on from its last finished step in the background.'
  }
  return MEANING[state]
}

export function contradictionOf({ history, contradicted }: KeyJson): Child {
  const entry = history.findLast((entry) => entry.type === 'contradiction')
  if (!contradicted || entry?.type !== 'contradiction') return undefined
  const id = entry.step === undefined ? 'this operation id' : `the id of the step “${entry.step}”`
  const [warning, advice] =
    entry.outcome === 'not-executed'
      ? ['This may never have been paid.', 'A late result reported no effect, after a verdict had said “executed”.']
      : ['This may have been paid twice.', 'A late result reported an effect, after the key had been freed.']
  const text = ` ${advice} Ask the provider for every payment with ${id}.`
  return h('p', { className: 'callout bad' }, h('b', {}, warning), text)
}

export function detailsCard(key: KeyJson): HTMLElement {
  const isInDoubt = key.state === 'unknown' && key.cause !== 'keeps-failing'
  const facts = factsOf([
    ['Tenant', key.tenant],
    ['Operation id', h('code', {}, key.operationId)],
    ['Request', key.request],
    ['Route', key.route && key.route !== key.request ? key.route : null],
    ['Cause', key.cause && causeOf(key.cause)],
    ['Error', key.error && errorOf(key.error)],
    ['Resumes', key.resumesAt && timeOf(key.resumesAt)],
    ['Grace period ends', isInDoubt && key.graceEndsAt ? timeOf(key.graceEndsAt) : null],
    ['Expires', key.expiresAt ? timeOf(key.expiresAt) : 'Not while it is open'],
  ])
  return card('Details', facts)
}

export function labelsCard({ labels }: KeyJson): Child {
  return Object.keys(labels).length > 0 && card('Labels', factsOf(Object.entries(labels)))
}

export function responseCard({ response, state }: KeyDetail): Child {
  if (!response && state !== 'completed') return undefined
  return card(state === 'unknown' ? 'Saved error' : 'Stored response', responseOf(response))
}

function factsOf(facts: readonly (readonly [string, Node | string | null])[]): HTMLElement {
  const pairs = facts.flatMap(([name, value]) => (value === null ? [] : [h('dt', {}, name), h('dd', {}, value)]))
  return h('dl', {}, ...pairs)
}

function responseOf(response: ResponseJson): HTMLElement {
  if (!response) return h('p', { className: 'soft' }, 'None is stored, so a retry gets 409.')
  if ('error' in response) return errorBox(response.error)
  const { status, headers, body, encoding } = response
  const head = [status, ...Object.entries(headers).map(([name, value]) => `${name}: ${value}`)].join('\n')
  const text =
    encoding === 'base64' ? '(binary)' : body.slice(0, LONGEST_BODY) + (body.length > LONGEST_BODY ? '…' : '')
  return h('pre', { tabIndex: 0 }, `${head}\n\n${text}`.trimEnd())
}
