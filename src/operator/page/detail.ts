import type { KeyJson, ResponseJson } from '../present.js'
import { get, type KeyDetail } from './api.js'
import { askErase, askExecuted, askNotExecuted } from './dialogs.js'
import { card, errorBox, h } from './dom.js'
import { badgeOf, causeOf, timeOf } from './words.js'

const LONGEST_BODY = 20_000

const MEANING: Record<KeyJson['state'], string> = {
  unknown: 'Money may have moved. Retries are held until this key is settled.',
  running: 'An attempt is at work on this key now.',
  completed: 'The work is done, and never runs again with this key.',
  paused: 'Some of its steps are finished. The next retry goes on from there.',
  released: 'There is proof of no effect. The next retry runs the work.',
}

export function backLink(): HTMLElement {
  return h('p', {}, h('a', { href: sessionStorage.getItem('unavez-list') ?? '#', id: 'back' }, '← Back to the list'))
}

export async function detailView(place: URLSearchParams, refresh: () => void): Promise<Node[]> {
  const key = await get<KeyDetail>('key', { tenant: place.get('tenant'), key: place.get('key') })
  const button = (text: string, className: string, ask: typeof askErase): HTMLElement =>
    h('button', { type: 'button', className, onclick: () => ask(key, refresh) }, text)
  const hasLabels = Object.keys(key.labels).length > 0
  const erasable = key.state !== 'running' && (key.stored !== 'nothing' || hasLabels)

  const facts = factsOf([
    ['Tenant', key.tenant],
    ['Operation id', h('code', {}, key.operationId)],
    ['Route', key.route],
    ['Cause', key.cause && causeOf(key.cause)],
    ['Grace period ends', key.state === 'unknown' && key.graceEndsAt ? timeOf(key.graceEndsAt) : null],
    ['Expires', timeOf(key.expiresAt)],
  ])
  const settle =
    key.state === 'unknown' &&
    card(
      'Settle this key',
      h('p', {}, 'Ask the provider about the operation id, then record what it says.'),
      h(
        'div',
        { className: 'row' },
        button('It was executed…', 'primary', askExecuted),
        button('It was not executed…', '', askNotExecuted),
      ),
    )
  return [
    backLink(),
    h('div', { className: 'row' }, h('h1', { tabIndex: -1 }, h('code', {}, key.key)), badgeOf(key.state)),
    h('p', { className: key.state === 'unknown' ? 'callout' : 'soft' }, MEANING[key.state]),
    h(
      'div',
      { className: 'columns' },
      h(
        'div',
        { className: 'stack' },
        hasLabels && card('Labels', factsOf(Object.entries(key.labels))),
        card('Details', facts),
        (key.response || key.state === 'completed') &&
          card(key.state === 'unknown' ? 'Saved error' : 'Stored response', ...responseOf(key.response)),
      ),
      h(
        'div',
        { className: 'stack' },
        settle,
        card('History', timelineOf(key)),
        erasable && h('p', {}, button('Erase the response and labels…', 'quiet', askErase)),
      ),
    ),
  ]
}

function factsOf(facts: readonly (readonly [string, Node | string | null])[]): HTMLElement {
  return h(
    'dl',
    {},
    ...facts.flatMap(([name, value]) => (value === null ? [] : [h('dt', {}, name), h('dd', {}, value)])),
  )
}

function responseOf(response: ResponseJson): Node[] {
  if (!response) return [h('p', { className: 'soft' }, 'None is stored, so a retry gets 409.')]
  if ('error' in response) return [errorBox(response.error)]
  const { status, headers, body, encoding } = response
  const head = [status, ...Object.entries(headers).map(([name, value]) => `${name}: ${value}`)].join('\n')
  const text =
    encoding === 'base64' ? '(binary)' : body.slice(0, LONGEST_BODY) + (body.length > LONGEST_BODY ? '…' : '')
  return [h('pre', { tabIndex: 0 }, `${head}\n\n${text}`)]
}

function timelineOf({ history, claimedAt }: KeyJson): HTMLElement {
  const step = (className: string, title: string, at: string, detail?: string): HTMLElement =>
    h('li', { className }, h('b', {}, title), detail && h('p', {}, detail), h('small', {}, timeOf(at)))
  const steps = history.map((entry) => step(entry.type, ...wordsFor(entry)))
  // Only the latest claim's time is kept, and a later claim has an entry of its own.
  const first = history.some((entry) => entry.type === 'claimed-again') ? undefined : step('', 'Claimed', claimedAt)
  return h('ol', { className: 'timeline' }, first, ...steps)
}

function wordsFor(entry: KeyJson['history'][number]): [title: string, at: string, detail?: string] {
  const { at } = entry
  switch (entry.type) {
    case 'unknown':
      return ['Held as unknown', at, causeOf(entry.cause)]
    case 'paused':
      return ['Paused', at, causeOf(entry.cause)]
    case 'started-over':
      return ['Started over', at, 'The handler said that nothing remains of its steps.']
    case 'claimed-again':
      return ['Claimed again', at]
    case 'late-result':
      return [`Late result: ${entry.outcome.replace('-', ' ')}`, at]
    case 'contradiction':
      return [
        `Contradiction: the attempt reported ${entry.outcome.replace('-', ' ')}`,
        at,
        'Check the provider for a double or a missing payment.',
      ]
    case 'verdict':
      return [
        `Settled as ${entry.outcome.replace('-', ' ')} by ${entry.by}${entry.forced ? ', forced' : ''}`,
        at,
        entry.reason,
      ]
    case 'erased':
      return [`Erased by ${entry.by}`, at, entry.reason]
  }
}
