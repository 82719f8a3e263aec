! OFFRAMP_CHECK names Fortran's variables, and takes no descriptor for a mistake.
! flags: -g
include 'support/test.inc'

module scenarios
  use test
  implicit none
contains
  subroutine double(a)
    real(8) :: a(:)
    integer :: i
    !$omp target teams distribute parallel do map(tofrom: a)
    do i = 1, size(a)
      a(i) = 2 * a(i)
    end do
  end subroutine

  subroutine mistakes()
    real(8), allocatable :: stale(:), lost(:), short(:), left(:), absent(:)
    real(8) :: seen
    integer :: i
    allocate (stale(64), lost(64), short(64), left(64), absent(64), source=1d0)
    !$omp target enter data map(to: stale, left)
    stale(5) = 2
    !$omp target map(from: seen)
    seen = stale(5)
    !$omp end target
    !$omp target map(to: lost)
    lost(3) = 4
    !$omp end target
    !$omp target map(tofrom: short(1:60))
    do i = 1, 64
      short(i) = 3
    end do
    !$omp end target
    !$omp target update from(absent)
    !$omp target exit data map(delete: stale)
    deallocate (left)
  end subroutine

  subroutine right()
    real(8), allocatable :: a(:), b(:)
    integer :: round
    do round = 1, 2
      allocate (a(32 * round), b(16), source=1d0)
      !$omp target enter data map(to: a, b)
      call double(a)
      call double(b)
      call double(a(9:))
      !$omp target update from(a)
      a(1) = 7
      !$omp target update to(a(1:1))
      call double(a)
      !$omp target exit data map(from: a, b)
      call check(a(1) == 14 .and. a(9) == 8 .and. b(16) == 2, 'results under the checker')
      deallocate (a, b)
    end do
  end subroutine
end module

program fortran_check
  use scenarios
  character(*), parameter :: on = 'OFFRAMP_CHECK=1'
  select case (scenario())
  case ('mistakes')
    call mistakes()
  case ('right')
    call right()
  case default
    call expect('mistakes', on, "warning: the region at .*25.* 'stale', which the host has changed", 'descriptor')
    call expect('mistakes', on, "warning: the device's results in 'lost' are dropped at .*28")
    call expect('mistakes', on, "error: the region at .*31.* writes past the end of 'short")
    call expect('mistakes', on, "warning: the update at .*36.* finds no mapping of 'absent'")
    call expect('mistakes', on, "warning: the mapping of 'left' at .*23.* is left behind")
    call expect('right', on, 'summary: 0 errors and 0 warnings', 'wrong')
    call right()
    print '(a)', 'ok'
  end select
end program
