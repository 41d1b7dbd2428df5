/** One key's page. */
import type { KeyDetail } from '../../present.js'
import { ApiError, get, type KeyName } from '../kit/api.js'
import { button, type Child, card, errorBox, fill, h, redrawing } from '../kit/dom.js'
import type { View } from '../kit/live.js'
import { mayChange } from '../kit/session.js'
import { badgesOf } from '../kit/words.js'
import { lastPosition } from '../list/position.js'
import { contradictionOf, detailsCard, labelsCard, meaningOf, responseCard } from './facts.js'
import { timelineOf } from './history.js'
import { repairButtons, settleCard } from './offers.js'
import { askMarkTaken } from './repairs.js'
import { stepsCard } from './steps.js'

/** The server's word on a key that it cannot show. */
interface Absence {
  readonly code: string
  readonly message: string
}

export function keyView(name: KeyName): View {
  const back = h('a', { href: lastPosition()?.hash ?? '#', id: 'back' }, '← Back to the list')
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
  const left = [key.steps.length > 0 && stepsCard(key), detailsCard(key), responseCard(key)]
  const right = [labelsCard(key), card('History', timelineOf(key)), repairButtons(key)]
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
