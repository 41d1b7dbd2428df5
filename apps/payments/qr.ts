/** CRC-16/CCITT-FALSE, as four upper-case hex digits. */
export function crc16(text: string): string {
  let crc = 0xffff
  for (const byte of Buffer.from(text)) {
    crc ^= byte << 8
    for (let bit = 0; bit < 8; bit++) crc = ((crc << 1) ^ (crc & 0x8000 ? 0x1021 : 0)) & 0xffff
  }
  return crc.toString(16).toUpperCase().padStart(4, '0')
}

const field = (tag: string, value: string): string => `${tag}${`${value.length}`.padStart(2, '0')}${value}`

/** An EMVCo merchant-presented payload, for one payment of `pesos` to `key`. */
export function qrPayload(key: string, pesos: number, merchant: string): string {
  const payload = [
    field('00', '01'),
    field('01', '12'),
    field('26', field('00', 'CO.COM.RBM.LLA') + field('04', key)),
    field('52', '0000'),
    field('53', '170'),
    field('54', `${pesos}`),
    field('58', 'CO'),
    field('59', merchant.replace(/[^ -~]/g, '').slice(0, 25)),
    field('60', 'BOGOTA'),
    '6304',
  ].join('')
  return payload + crc16(payload)
}
