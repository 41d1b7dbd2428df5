/** One key's page: its facts, its timeline and its response, under what is to be done about it. */

import type { KeyDetail, KeyJson, KeyPageJson, ResponseJson } from '../../present.js'
import { ApiError, get, type KeyName, mayChange } from '../kit/api.js'
import { button, type Child, card, errorBox, fill, h, redrawing } from '../kit/dom.js'
import type { View } from '../kit/live.js'
import { wayBack } from '../kit/position.js'
import { badgesOf, causeOf, errorOf, linkTo, timeOf, versionOf } from '../kit/words.js'
import { askMarkTaken, repairButtons } from './changes.js'
import { calloutsOf } from './meaning.js'
import { timelineOf, valueBox } from './timeline.js'
import { settleCard } from './verdicts.js'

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
  const draw = redrawing(content, ({ found }: { found: KeyPageJson | Absence; mayChange: boolean }) => {
    fill(badges, ...('state' in found ? badgesOf(found) : []))
    return 'state' in found ? pageOf(found) : absenceOf(name, found)
  })
  let isDrawn = false
  return {
    title: name.key,
    nodes: [h('p', {}, back), h('div', { className: 'row' }, heading, badges), content],
    async refresh(signal) {
      const found = await get<KeyPageJson>('key', { ...name }, signal).catch(asAbsence)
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

function pageOf(key: KeyPageJson): Child[] {
  const left = [labelsCard(key), detailsCard(key), repairButtons(key)]
  const right = [card('Timeline', timelineOf(key)), valueCard(key), responseCard(key)]
  return [
    ...calloutsOf(key),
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

function detailsCard(key: KeyPageJson): HTMLElement {
  const { tenant, definition, cause, error, route } = key
  const isInDoubt = key.state === 'unknown' && cause !== 'keeps-failing'
  const facts = factsOf([
    ['Tenant', tenant],
    ['Key as sent', key.sentKey === key.key ? null : h('code', {}, key.sentKey)],
    ['Operation', definition && versionOf(definition)],
    ['Operation id', h('code', {}, key.operationId)],
    ...key.earlierRuns.map(({ operationId }): Fact => ['Earlier id', h('code', {}, operationId)]),
    ...key.sameOrder.map((other): Fact => ['Same order', linkTo({ tenant, key: other })]),
    ...key.batches.map((batch): Fact => ['In the batch', linkTo({ tenant, key: batch })]),
    ['Request', key.request],
    ['Route', route && route !== key.request && !definition ? route : null],
    ['Cause', cause && causeOf(cause, error)],
    ['Error', error && errorOf(error)],
    ['Resumes', key.state === 'waiting' ? null : key.resumesAt && timeOf(key.resumesAt)],
    ['Grace period ends', isInDoubt && key.graceEndsAt ? timeOf(key.graceEndsAt) : null],
    ['Expires', key.expiresAt ? timeOf(key.expiresAt) : 'Not while anything is left to do'],
  ])
  return card('Details', facts)
}

function labelsCard({ labels }: KeyJson): Child {
  return Object.keys(labels).length > 0 && card('Labels', factsOf(Object.entries(labels)))
}

function valueCard({ value }: KeyDetail): Child {
  return value && card('Value', valueBox('the operation', value))
}

/** A defined operation has a value, and a response only if a route has answered for it. */
function responseCard({ response, state, definition }: KeyDetail): Child {
  if (definition ? !definition.isHandedOver || !response : !response && state !== 'completed') return undefined
  return card(state === 'unknown' ? 'Saved error' : 'Stored response', responseOf(response))
}

type Fact = readonly [name: string, value: Node | string | null]

function factsOf(facts: readonly Fact[]): HTMLElement {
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
