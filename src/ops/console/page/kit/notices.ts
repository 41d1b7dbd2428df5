/** What became of a change. A notice stands above every view, so it is seen wherever the operator has gone. */
import { button, byId, type Child, fill, h } from './dom.js'

/** A notice stays until it is dismissed. A `brief` one also goes with the next view, or the next notice. */
export function announce(kind: 'brief' | 'lasting' | 'bad', ...content: Child[]): void {
  const notice = h('div', { className: `notice ${kind}` }, h('p', {}, ...content))
  notice.append(button('Dismiss', 'quiet', () => notice.remove()))
  dropBriefNotices()
  byId('notices').append(notice)
}

export function dropBriefNotices(): void {
  for (const notice of byId('notices').querySelectorAll('.brief')) notice.remove()
}

export function dropNotices(): void {
  fill(byId('notices'))
}
