/** What an operator can do to a key. A read-only token gets the advice, and no buttons. */
import type { KeyDetail, KeyJson } from '../../present.js'
import { button, type Child, card, h } from '../kit/dom.js'
import { mayChange } from '../kit/session.js'
import { HOW_TO_FIND_OBSERVED } from '../kit/words.js'
import { askErase, askForceFree, askMarkHandled, askMarkTaken, mayBeErased, mayBeForcedFree } from './repairs.js'
import { askExecuted, askNotExecuted, askTryAgain } from './verdicts.js'

export function settleCard(key: KeyJson): HTMLElement | undefined {
  const eitherWay = [
    button('It was executed…', 'primary', () => askExecuted(key)),
    button('It was not executed…', '', () => askNotExecuted(key)),
  ]
  const step = key.steps.find(({ state }) => state === 'in-doubt')
  if (step && key.hadEffect) {
    const advice = ['This step had its effect, but its value was not stored. Give one that the code can go on with.']
    const supply = button('Supply the value…', 'primary', () => askExecuted(key))
    return offer(`Supply the value of “${step.name}”`, [...advice, idOf(step.id)], [supply])
  }
  if (step) {
    const advice = [
      'Ask the provider about this step’s id, not the operation’s, then record what it says.',
      idOf(step.id),
    ]
    return offer(`Settle the step “${step.name}”`, advice, eitherWay)
  }
  if (key.verdictOn === 'result') {
    const advice = ['The work was executed, but its result was not stored. Give one that retries can get.']
    return offer('Supply the result', advice, [button('Supply the result…', 'primary', () => askExecuted(key))])
  }
  if (key.verdictOn !== 'key') return undefined
  if (key.cause === 'keeps-failing') {
    return offer(
      'Resume this operation',
      ['Mend what makes it fail, then let it try again. If you have finished its work some other way, complete it.'],
      [button('Try again…', 'primary', () => askTryAgain(key)), button('Complete it…', '', () => askExecuted(key))],
    )
  }
  return offer('Settle this key', whatToAsk(key), eitherWay)
}

function whatToAsk({ observed, steps, operationId }: KeyJson): Child[] {
  if (observed) {
    return [`It ran in observe mode, so the provider may never have got its operation id. ${HOW_TO_FIND_OBSERVED}`]
  }
  if (steps.length > 0) return ['Ask the provider about each step’s id, then record what it says.']
  return ['Ask the provider about the operation id, then record what it says.', idOf(operationId)]
}

/** The rare changes. */
export function repairButtons(key: KeyDetail): HTMLElement | undefined {
  if (!mayChange()) return undefined
  return h(
    'div',
    { className: 'row' },
    key.contradicted && key.state !== 'running' && button('Mark as handled…', '', () => askMarkHandled(key)),
    mayBeForcedFree(key) && button('Force free…', '', () => askForceFree(key)),
    key.state === 'released' && button('Mark as taken…', '', () => askMarkTaken(key)),
    mayBeErased(key) && button('Erase the response and labels…', '', () => askErase(key)),
  )
}

function offer(title: string, advice: Child[], buttons: HTMLElement[]): HTMLElement {
  const actions = mayChange()
    ? h('div', { className: 'row' }, ...buttons)
    : h('small', {}, 'Your token is read-only, so somebody else must record it.')
  return card(title, h('p', { className: 'prose' }, ...advice), actions)
}

function idOf(id: string): HTMLElement {
  return h('code', { className: 'id' }, id)
}
