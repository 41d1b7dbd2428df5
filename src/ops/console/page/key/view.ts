/** One key's page: what it says of the key, its steps and its response. */

import type { KeyDetail, KeyJson, ResponseJson, StepJson } from '../../present.js'
import { ApiError, get, type KeyName, mayChange } from '../kit/api.js'
import { button, type Child, card, errorBox, fill, h, redrawing } from '../kit/dom.js'
import type { View } from '../kit/live.js'
import { wayBack } from '../kit/position.js'
import { badgesOf, causeOf, errorOf, timeOf } from '../kit/words.js'
import { askMarkTaken, repairButtons, settleCard } from './changes.js'
import { timelineOf } from './history.js'

/** The server's word on a key that it cannot show. */
interface Absence {
  readonly code: string
  readonly message: string
}

export function keyView(name: KeyName): View {
  const back = h('a', { href: wayBack(), id: 'back' }, '← Back')
  const heading = h('h1', { tabIndex: -1 }, h('code', {}, name.key))
  const badges = h('span', { className: 'chips' })
  const content = h('div', { className: 'stack' }, h('p', { className: 'soft' }, 'Loading…'))
  const draw = redrawing(content, ({ found }: { found: KeyDetail | Absence; mayChange: boolean }) => {
    fill(badges, ...('state' in found ? badgesOf(found) : []))
    return 'state' in found ? pageOf(found) : absenceOf(name, found)
  })
  let isDrawn = false
  return {
    title: name.key,
    nodes: [h('p', {}, back), h('div', { className: 'row' }, heading, badges), content],
    async refresh(signal) {
      const found = await get<KeyDetail>('key', { ...name }, signal).catch(asAbsence)
      if (signal.aborted) return
      const hadFocus = content.contains(document.activeElement)
      draw({ found, mayChange: mayChange() })
      isDrawn = true
      if (hadFocus && !content.contains(document.activeElement)) heading.focus({ preventScroll: true })
    },
    doubt() {
      if (!isDrawn) fill(content, h('p', { className: 'soft' }, 'This key cannot be shown until the server answers.'))
    },
  }
}

function asAbsence(error: unknown): Absence {
  if (!(error instanceof ApiError && ['not-found', 'unreadable', 'invalid'].includes(error.code))) throw error
  return { code: error.code, message: error.message }
}

function pageOf(key: KeyDetail): Child[] {
  const left = [labelsCard(key), detailsCard(key)]
  const right = [
    key.steps.length > 0 && stepsCard(key),
    card('History', timelineOf(key)),
    responseCard(key),
    repairButtons(key),
  ]
  return [
    contradictionOf(key),
    h('p', { className: key.state === 'unknown' ? 'callout' : 'soft' }, meaningOf(key)),
    settleCard(key),
    h(
      'div',
      { className: 'columns' },
      h('div', { className: 'stack' }, ...left),
      h('div', { className: 'stack' }, ...right),
    ),
  ]
}

function absenceOf(name: KeyName, { code, message }: Absence): Child[] {
  if (code === 'invalid') return [errorBox('This address names no key: a key and a tenant have 1 to 255 characters.')]
  if (code === 'unreadable') return [errorBox(`${message}. The key stays taken, and its retries get 500.`)]
  const text = `The tenant “${name.tenant}” has no such key. It may have expired, or a restore may have forgotten it.`
  const mark =
    mayChange() &&
    h(
      'p',
      {},
      button('Mark as taken…', '', () => askMarkTaken(name)),
    )
  return [card('No such key', h('p', { className: 'prose' }, text), mark)]
}

const MEANING: Record<KeyJson['state'], string> = {
  unknown: 'Money may have moved. Retries are held until this key is settled.',
  running: 'An attempt is at work on this key now.',
  completed: 'The work is done, and never runs again with this key.',
  paused: 'Nothing is in doubt. It goes on from its last finished step when its caller retries.',
  waiting: 'It waits for a signal, a time or a batch, and goes on by itself.',
  cancelled: 'It was called off, and nothing runs with this key again.',
  released: 'It counts as not executed. The next retry runs the work.',
}

function meaningOf({ state, cause, stepInDoubt, resumedBy, resumesAt, markedTaken }: KeyJson): string {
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

function contradictionOf({ history, contradicted }: KeyJson): Child {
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

function detailsCard(key: KeyJson): HTMLElement {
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

function labelsCard({ labels }: KeyJson): Child {
  return Object.keys(labels).length > 0 && card('Labels', factsOf(Object.entries(labels)))
}

function responseCard({ response, state }: KeyDetail): Child {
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
  const { status, headers, text } = response
  const head = [status, ...Object.entries(headers).map(([name, value]) => `${name}: ${value}`)].join('\n')
  return h('pre', { tabIndex: 0 }, `${head}\n\n${text ?? '(binary)'}`.trimEnd())
}

const STEP_STATES: Record<StepJson['state'], string> = {
  done: 'done',
  running: 'running',
  'no-effect': 'no effect',
  'in-doubt': 'in doubt',
  waiting: 'waiting',
}

function stepsCard({ steps }: KeyDetail): HTMLElement {
  return card(
    'Steps',
    h('ol', { className: 'steps', ariaLabel: 'Steps' }, ...steps.map(stepItem)),
    h('small', {}, 'Each step has its own id for the provider. Later steps show once they start.'),
  )
}

function stepItem(
  { name, id, state, startedAt, value, error }: KeyDetail['steps'][number],
  index: number,
): HTMLElement {
  return h(
    'li',
    { className: state },
    h(
      'div',
      { className: 'row' },
      h('b', {}, `${index + 1}. `, h('bdi', {}, name)),
      h('span', { className: `badge ${state}` }, STEP_STATES[state]),
      h('small', {}, timeOf(startedAt)),
    ),
    h('code', { className: 'id' }, id),
    value && 'text' in value && h('pre', { tabIndex: 0, ariaLabel: `Value of ${name}` }, value.text),
    value && 'error' in value && h('small', {}, `Its value is hidden. ${value.error}.`),
    error && h('small', {}, `It threw ${errorOf(error)}.`),
  )
}
